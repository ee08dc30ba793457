"""Private parts of PyTorch's autograd engine."""

import torch


def in_backward_pass() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)
