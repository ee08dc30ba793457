"""PyTorch buffers whose shape is known only at run time."""

from dynbuffer._atomic import load_state_dict
from dynbuffer._averaging import AveragedModel
from dynbuffer._bank import MemoryBank
from dynbuffer._dcp import sized_state_dict
from dynbuffer._distributed import gather, gather_state_dict, keep_per_rank
from dynbuffer._huggingface import PreTrainedMixin
from dynbuffer._module import DynamicBufferMixin, DynamicBufferModule, make_dynamic

__version__ = "0.0.0"

__all__ = [
    "AveragedModel",
    "DynamicBufferMixin",
    "DynamicBufferModule",
    "MemoryBank",
    "PreTrainedMixin",
    "gather",
    "gather_state_dict",
    "keep_per_rank",
    "load_state_dict",
    "make_dynamic",
    "sized_state_dict",
]
