"""Let Lightning compare ranks, resume sharded checkpoints and average models with banks."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.optim.swa_utils import AveragedModel

from dynbuffer import _compat
from dynbuffer._averaging import fixed_shapes
from dynbuffer._bank.bank import gathered
from dynbuffer._errors import UnsupportedError
from dynbuffer._load.dcp import read_metadata, sized
from dynbuffer._load.declare import dynamic_modules, dynamic_names, saved_slots
from dynbuffer._load.replace import NOTE_SUFFIX
from dynbuffer._wrappers import compare_banks, compare_plain_buffers

# Where Lightning's weight averaging moves the model's state, to put the average in its place.
_UNAVERAGED = "current_model_state"


class Hooks:
    """Wraps the steps of Lightning that assume fixed shapes and offer no hook."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # The model may create its banks later, in `configure_model`.
        strategy = trainer.strategy
        kinds = {kind.__name__ for kind in type(strategy).__mro__}  # The same in both packages.
        if kinds & {"FSDPStrategy", "ModelParallelStrategy"}:
            is_fsdp = "FSDPStrategy" in kinds
            vars(strategy)["load_checkpoint"] = partial(_load_sharded, strategy, is_fsdp)
        elif "DDPStrategy" in kinds:
            vars(strategy)["setup"] = partial(_set_up_ddp, strategy)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        for callback in trainer.callbacks:
            average = getattr(callback, "_average_model", None)
            if isinstance(average, AveragedModel) and dynamic_modules(average):
                # The live banks serve throughout, so the average needs no copy of them.
                fixed = fixed_shapes(pl_module, average)
                stock = partial(type(average).update_parameters, average)
                vars(average)["update_parameters"] = fixed(stock)
                for name in "_swap_models", "_copy_average_to_current", "on_save_checkpoint":
                    block = gathered(average) if name == "on_save_checkpoint" else fixed
                    vars(callback)[name] = block(partial(getattr(type(callback), name), callback))

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        """Refuse ranks that differ. Save averaged weights with the live dynamic buffers."""
        if trainer.world_size > 1 and dynamic_modules(pl_module):
            compare_plain_buffers(pl_module, None)
        if _UNAVERAGED in checkpoint:
            averaged = checkpoint["state_dict"]
            for key in _dynamic_entries(averaged, pl_module):
                del averaged[key]
            averaged.update(_dynamic_entries(checkpoint[_UNAVERAGED], pl_module))


def _set_up_ddp(strategy: Any, trainer: Any) -> None:
    """Outside `fit`, Lightning broadcasts rank 0's buffers without making a DDP wrapper."""
    model = strategy.lightning_module
    if trainer.state.fn != "fit" and dynamic_modules(model):
        compare_banks(model)
        compare_plain_buffers(model, None)
    type(strategy).setup(strategy, trainer)


def _load_sharded(strategy: Any, is_fsdp: bool, checkpoint_path: Any, *args: Any, **kw: Any) -> Any:
    model = strategy.lightning_module
    load = partial(type(strategy).load_checkpoint, strategy, checkpoint_path, *args, **kw)
    if not dynamic_modules(model):
        return load()
    path = Path(strategy.broadcast(checkpoint_path))
    if path.is_dir():
        with sized(model, read_metadata(path), "model." if is_fsdp else "state_dict."):
            return load()
    if is_fsdp:
        return load()
    # This strategy would load a file one key at a time, and only the keys that the model has.
    hidden = [(m, dynamic_names(m)) for m in model.modules() if not _compat.is_norm(m)]
    with _compat.buffers_hidden(hidden):
        checkpoint = load()
    weights_only = kw.get("weights_only", False)  # As Lightning has just read it.
    state = torch.load(path, "cpu", mmap=True, weights_only=weights_only)["state_dict"]
    missing = model.load_state_dict(_dynamic_entries(state, model), strict=False).missing_keys
    if model.strict_loading and (lacking := [*_dynamic_entries(dict.fromkeys(missing), model)]):
        raise UnsupportedError(
            f"{path} lacks {lacking}. Set the model's strict_loading to False to do without them."
        )
    return checkpoint


def _dynamic_entries(state: dict[str, Any], model: Any) -> dict[str, Any]:
    """The entries of the model's dynamic buffers, with their notes and without batch norm's."""
    slots = saved_slots(model, state).items()
    buffers = {key: m for key, (m, name) in slots if name not in _compat.parameters(m)}
    keys = {key for key, module in buffers.items() if not _compat.is_norm(module)}
    return {key: value for key, value in state.items() if key.removesuffix(NOTE_SUFFIX) in keys}
