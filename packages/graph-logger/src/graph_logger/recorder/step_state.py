"""Copies of what a step starts from, which are cheap enough to take before every step."""

import copy
import dataclasses
import math
from collections import OrderedDict, UserDict
from collections.abc import Callable, Iterable
from typing import Any
from weakref import ref

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from graph_logger.recorder import compat

_SETTINGS = frozenset({int, float, bool, str, type(None)})
_TABLES = frozenset({dict, OrderedDict, set})
_MAX_KEPT_ELEMENTS = 1 << 20


def with_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A copy of a batch's containers and dataclasses, with each tensor in them changed."""
    if isinstance(value, Tensor):
        return value if isinstance(value, nn.Parameter) else change(value)
    if isinstance(value, dict | UserDict):  # The copy of another mapping may share its items.
        mapping = copy.copy(value)
        for key, item in value.items():
            mapping[key] = with_tensors(item, change)
        return mapping
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(with_tensors(item, change) for item in value))
    if type(value) in (list, tuple):
        return type(value)([with_tensors(item, change) for item in value])
    if dataclasses.is_dataclass(value) and not isinstance(value, type | nn.Module):
        record = copy.copy(value)
        for each in dataclasses.fields(value):
            item = with_tensors(getattr(value, each.name, None), change)
            object.__setattr__(record, each.name, item)
        return record
    return value


def cloned(tensor: Tensor) -> Tensor:
    """A copy that has no history, and needs a gradient if the tensor does."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def kept_on_host(tensor: Tensor) -> Tensor:
    """A copy in the host's memory. The tensor's device does not wait for it."""
    kept = tensor.detach().to("cpu", non_blocking=True).requires_grad_(tensor.requires_grad)
    vars(kept)["home"] = tensor.device
    return kept


def at_home(tensor: Tensor) -> Tensor:
    """The tensor, moved back if it was `kept_on_host`."""
    return tensor.to(vars(tensor).get("home", tensor.device))


class ModelState:
    """The small things that a step can change in a model before its update.

    Those are its modes and counters, its buffers and tensor attributes of up to a million elements,
    and which of its parameters are frozen. Keeping the weights too would double their memory.

    Attributes:
        values: The dataclasses and the tuples of small tensors among its attributes, such as a
            recurrent state. A step may replace these whole, so they are kept and not copied.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._entries: list[tuple[Any, dict[str, Any]]] = []
        self._trainable: list[tuple[Any, dict[str, bool]]] = []
        self._large: list[tuple[Any, str, ref[Tensor], int]] = []
        self.values: list[Any] = []
        for module in modules:
            _, parameters, buffers = compat.stored_members(module)
            self._keep(vars(module))
            if len(buffers):
                self._keep(buffers)
            if len(parameters):
                flags = {k: v.requires_grad for k, v in parameters.items() if v is not None}
                self._trainable.append((parameters, flags))

    def _keep(self, table: Any) -> None:
        kept = {}
        for name, value in table.items():
            if type(value) in _SETTINGS:
                kept[name] = value
            elif type(value) in _TABLES:
                continue
            elif _is_small(value):
                kept[name] = cloned(value)
            elif type(value) is Tensor and value.grad_fn is None:
                self._large.append((table, name, ref(value), compat.version_of(value)))
            elif _is_replaced_whole(value):
                kept[name] = value
                self.values.append(value)
        self._entries.append((table, kept))

    def apply(self, is_shared: Callable[[object, str], bool]) -> None:
        """Give the model this state where no other thread uses it. A snapshot must take it back."""
        for table, name, reference, version in self._large:
            if is_shared(table, name):
                continue
            old = reference()
            if old is not None and compat.version_of(old) == version:
                table[name] = cloned(old)
            elif name in table and type(table[name]) is Tensor:
                # A NaN that the step has written there must not be reported as its own cause.
                table[name] = table[name].detach().nan_to_num(0, 0, -math.inf)
        for table, kept in self._entries:
            for name, value in kept.items():
                if not is_shared(table, name):
                    table[name] = cloned(value) if isinstance(value, Tensor) else value
        for parameters, flags in self._trainable:
            for name, parameter in parameters.items():
                if name in flags and parameter is not None and not is_lazy(parameter):
                    parameter.requires_grad_(flags[name])


def _is_replaced_whole(value: Any) -> bool:
    if isinstance(value, tuple):
        return bool(value) and all(map(_is_small, value))
    # The outputs of transformers are dataclasses and dicts at once, and hold activations.
    return dataclasses.is_dataclass(type(value)) and not isinstance(value, dict)


def _is_small(value: Any) -> bool:
    return type(value) is Tensor and value.grad_fn is None and value.numel() <= _MAX_KEPT_ELEMENTS
