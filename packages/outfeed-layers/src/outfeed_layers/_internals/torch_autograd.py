"""Private parts of PyTorch's autograd engine."""

import torch


def in_backward_pass() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a placeholder of `torch.vmap` or of another function transform."""
    return bool(torch._C._functorch.is_functorch_wrapped_tensor(tensor))
