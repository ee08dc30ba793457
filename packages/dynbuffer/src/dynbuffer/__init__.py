"""PyTorch buffers and parameters whose shape is known only at run time."""

from dynbuffer import _old_pickles, _wrappers  # noqa: F401
from dynbuffer._averaging import AveragedModel
from dynbuffer._bank.bank import MemoryBank, gathered
from dynbuffer._errors import DynbufferError
from dynbuffer._load.atomic import load_state_dict
from dynbuffer._load.dcp import sized_state_dict
from dynbuffer._load.declare import DynamicBufferMixin, DynamicBufferModule, make_dynamic
from dynbuffer.huggingface import PreTrainedMixin

__version__ = "0.2.0"

__all__ = [
    "AveragedModel",
    "DynamicBufferMixin",
    "DynamicBufferModule",
    "DynbufferError",
    "MemoryBank",
    "PreTrainedMixin",
    "gathered",
    "load_state_dict",
    "make_dynamic",
    "sized_state_dict",
]
