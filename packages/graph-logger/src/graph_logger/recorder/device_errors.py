"""Tells an error after which a GPU runs nothing more, such as a kernel's failed assertion."""

import re

import torch

_FROM_DEVICE = re.compile(r"CUDA error|cuDNN error|Error \[CUDA\]")


def has_stopped_device(error: BaseException | None) -> bool:
    """Whether the error is of that kind. It is raised at whichever later op notices it."""
    if not isinstance(error, RuntimeError) or not _FROM_DEVICE.search(str(error)):
        return False
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False
