"""Notice when a model is wrapped by code that copies its buffers as if their shapes were fixed.

DDP, FSDP and `AveragedModel` do not tell a model that it is being wrapped. They register it as a
child, which PyTorch's module registration hook sees. Importing the package installs that hook.
"""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import swa_utils

from dynbuffer import _compat
from dynbuffer._averaging import update_average
from dynbuffer._bank import MemoryBank, sync
from dynbuffer._bank.channel import Group, channel_of
from dynbuffer._bank.saved import MARKER, is_entry
from dynbuffer._errors import InvalidValueError, UnsupportedError
from dynbuffer._load.declare import dynamic_modules, dynamic_slots
from dynbuffer._load.tensors import checksum

# The groups across which FSDP holds copies of a module's dynamic buffers.
_fsdp_groups: WeakKeyDictionary[nn.Module, list[Group]] = WeakKeyDictionary()


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if isinstance(child, MemoryBank):
        child._name = name
    if child is None or name not in ("module", "_fsdp_wrapped_module"):
        return
    if isinstance(parent, DistributedDataParallel):
        _guard_ddp(parent, child)
    elif isinstance(parent, swa_utils.AveragedModel) and dynamic_modules(child):
        vars(parent)["update_parameters"] = partial(update_average, parent)
    elif name != "module" and "process_group" in vars(parent):
        compare_banks(child)  # FSDP's `sync_module_states` does not copy them.
        guard_fsdp(child, [vars(parent)["process_group"]])


def compare_banks(model: nn.Module) -> None:
    for bank in model.modules():
        if isinstance(bank, MemoryBank):
            bank._together("wrap", sync.compare, None)


def _guard_ddp(ddp: DistributedDataParallel, model: nn.Module) -> None:
    modules = dynamic_modules(model)
    if not modules:
        return
    compare_banks(model)
    keys = {key for key, _ in model.named_buffers()}
    markers = {key for key in keys if key.endswith(MARKER)}
    ddp.parameters_to_ignore |= markers  # A broadcast would make each forward pass collective.
    # A module that is no bank may register its dynamic buffers later.
    has_others = any(not isinstance(module, MemoryBank) for module in modules)
    if _summaries(model) or (has_others and keys - markers):
        compare_plain_buffers(model, ddp.process_group)
        ddp.register_forward_pre_hook(check_before_forward)
        ddp.register_forward_hook(check_after_forward)


def check_before_forward(ddp: Any, inputs: object) -> None:
    """Compare the ranks before DDP broadcasts. Pickles of a DDP wrapper name both hooks."""
    will_copy = _compat.ddp_will_copy_buffers(ddp)
    ddp._compared = None
    if will_copy and not _compat.ddp_is_joining(ddp):
        ddp._compared = _compat.uncompiled(compare_plain_buffers)(ddp.module, ddp.process_group)
    elif will_copy and _summaries(ddp.module):
        raise UnsupportedError(
            "Under DDP's join, the ranks cannot compare their dynamic buffers before DDP "
            "overwrites them. Turn off DDP's broadcast of buffers."
        )


def check_after_forward(ddp: Any, *_: object) -> None:
    """After a pass without gradients, a rank may go on alone. So compare what the pass resized."""
    if ddp._compared is not None and not _compat.ddp_will_copy_buffers(ddp):
        _compat.uncompiled(compare_plain_buffers)(ddp.module, ddp.process_group, ddp._compared)


def guard_fsdp(units: nn.Module | list[nn.Module], groups: list[Group]) -> None:
    """FSDP saves one rank's buffers. All ranks run its forward pass, so they compare there."""
    for unit in units if isinstance(units, list) else [units]:
        slots = dynamic_slots(unit).values()
        owners = [m for m, name in slots if _is_plain(m, name) and not _compat.is_norm(m)]
        if owners and unit not in _fsdp_groups:
            _fsdp_groups.update(dict.fromkeys([unit, *owners], groups))
            unit.register_forward_hook(compare_under_fsdp)


def compare_under_fsdp(module: nn.Module, *_: object) -> None:
    for group in _fsdp_groups.get(module, ()):
        _compat.uncompiled(compare_plain_buffers)(module, group)


def compare_plain_buffers(model: nn.Module, group: Group, before: Any = None) -> dict[str, str]:
    channel = channel_of(group)
    if channel is None:
        return {}
    with channel.meeting("the comparison of dynamic buffers"):
        everyone: list[dict[str, str]] = channel.exchange(_summaries(model, before))
    for key in sorted(set().union(*everyone)):
        found = [each.get(key, "None") for each in everyone]
        if len(set(found)) > 1:
            raise InvalidValueError(
                f"A broadcast or a checkpoint would overwrite the dynamic buffer '{key}' with one "
                f"rank's, but the ranks differ: {channel.describe(found)}. To keep every rank's "
                "rows, hold them in a MemoryBank. Otherwise give all ranks the same value, or "
                "leave the buffer out of dynamic_buffers if one rank's should win."
            )
    return everyone[0]


def _is_plain(module: nn.Module, name: str) -> bool:
    return not (isinstance(module, MemoryBank) and is_entry(name))


def _summaries(model: nn.Module, before: dict[str, str] | None = None) -> dict[str, str]:
    """The dtype, shape and checksum of each dynamic buffer that is not in a bank."""
    summaries = {}
    for key, (module, name) in dynamic_slots(model).items():
        if _is_plain(module, name) and key not in getattr(model, _compat.DDP_IGNORED, ()):
            buffer = _compat.buffers(module).get(name)
            summaries[key] = "None"
            if buffer is not None and not is_lazy(buffer):
                summaries[key] = f"{buffer.dtype} {tuple(buffer.shape)}"
                # A buffer with the form that it had `before` may be a count that is reduced later.
                is_count = before and before.get(key, "").startswith(summaries[key])
                if not (is_count or _compat.is_norm(module)):  # DDP replaces a norm's statistics.
                    summaries[key] += f" with checksum {checksum(buffer):x}"
    return summaries


nn.modules.module.register_module_module_registration_hook(_on_new_child)
