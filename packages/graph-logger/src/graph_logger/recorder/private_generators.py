"""Gives one thread copies of the global generators of PyTorch, of Python and of NumPy.

A thread such as a prefetcher draws from the global ones at any time. Rewinding those would hand it
the same numbers twice.
"""

import copy
import gc
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from types import BuiltinMethodType, MethodType
from typing import Any

import torch

from graph_logger.recorder import compat
from graph_logger.recorder.ops import flat_tensors
from graph_logger.recorder.side_effects import Unrepeatable
from graph_logger.recorder.threads import frames_of_other_threads
from graph_logger.recorder.variables import own_attributes

_COPIES: ContextVar[dict[int, Any] | None] = ContextVar("copies", default=None)
"""This thread's copy of each global generator, by the id of that."""

_DRAWS_ON_DEVICE = (
    "the pass draws random numbers on an accelerator while another thread runs your code, "
    "and could make that thread draw the same numbers twice"
)

_METHODS = (MethodType, BuiltinMethodType)

_LOCK = threading.Lock()
"""Two threads must not put in and take out the stand-ins at once."""


def needs_private_generators() -> bool:
    """Whether another thread is in the user's code, and this one has no copies yet."""
    return _COPIES.get() is None and bool(frames_of_other_threads())


def has_private_copy(generator: object) -> bool:
    """Whether this is a global generator that the present thread must leave to the others."""
    return id(generator) in (_COPIES.get() or ())


@contextmanager
def private_generators() -> Iterator[None]:
    """Let this thread draw from, seed and set copies, while the others use the real ones."""
    with _LOCK, ExitStack() as stack:
        shared = [vars(random)["_inst"]]
        if "numpy.random.mtrand" in sys.modules:
            shared.append(vars(sys.modules["numpy.random.mtrand"])["_rand"])
        for table, name, value in _references(shared):
            _replace(stack, table, name, _stand_in(value))
        # `get_rng_state`, `set_rng_state` and `manual_seed` use this name.
        _replace(stack, vars(torch.random), "default_generator", _proxy(torch.default_generator))
        of_torch = [torch.default_generator]
        for table in map(vars, compat.accelerators_in_use()):
            if of_devices := table.get("default_generators"):
                of_torch += of_devices
                _replace(stack, table, "default_generators", tuple(map(_proxy, of_devices)))
        copies = {id(each): copy.deepcopy(each) for each in shared}
        copies |= {id(e): torch.Generator(e.device).set_state(e.get_state()) for e in of_torch}
        stack.callback(_COPIES.reset, _COPIES.set(copies))
        own = copies[id(torch.default_generator)]
        stack.enter_context(compat.dispatch_mode_on(_OwnDraws(own)))
        yield


def _references(generators: list[Any]) -> list[tuple[dict[str, Any], str, Any]]:
    """Where modules hold their methods, and where objects such as SciPy's hold NumPy's itself."""
    homes = [vars(sys.modules[type(generator).__module__]) for generator in generators]
    methods = [each for home in homes for each in home.values() if type(each) in _METHODS]
    ids = {id(each) for each in methods if each.__self__ in generators} | set(map(id, generators))
    holders: list[Any] = list(sys.modules.values())
    holders += gc.get_referrers(*generators[1:]) if generators[1:] else ()
    tables = [each if type(each) is dict else own_attributes(each) for each in holders]
    return [
        (table, name, value)
        for table in {id(each): each for each in tables}.values()
        if not ids.isdisjoint(map(id, table.values()))
        for name, value in table.copy().items()
        if id(value) in ids
    ]


def _replace(stack: ExitStack, table: dict[str, Any], name: str, stand_in: Any) -> None:
    original = table[name]

    def put_back() -> None:
        if table.get(name) is stand_in:
            table[name] = original

    stack.callback(put_back)
    table[name] = stand_in


def _for_this_thread(generator: Any) -> Any:
    return (_COPIES.get() or {}).get(id(generator), generator)


def _stand_in(value: Any) -> Any:
    """For a generator or one of its methods. It goes on working if some code keeps it."""
    if not callable(value):
        return _proxy(value, type(value))
    generator, name = value.__self__, value.__name__
    return lambda *args, **kwargs: getattr(_for_this_thread(generator), name)(*args, **kwargs)


def _proxy(generator: Any, base: type = object) -> Any:
    def attribute(_: object, name: str) -> Any:
        return getattr(_for_this_thread(generator), name)

    kind: Any = type(base.__name__, (base,), {"__getattribute__": attribute})
    return kind.__new__(kind)


class _OwnDraws(compat.DispatchMode):
    """Hands a generator to each op that would draw from the CPU's global one.

    An accelerator's fused kernels accept none, so a draw there is refused.
    """

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with compat.unobserved():
            if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
                return func(*args, **kwargs)
            if types:  # A tensor subclass runs the op on its own parts, which then come here.
                return NotImplemented
            tensors = flat_tensors((args, kwargs))
            device = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
            if device.type == "cpu":
                return compat.call_with_generator(self, func, args, kwargs, self._generator)
            if device.type != "meta" and _draws(compat.named_arguments(func, args, kwargs)):
                raise Unrepeatable(_DRAWS_ON_DEVICE)
            return func(*args, **kwargs)


def _draws(arguments: dict[str, Any]) -> bool:
    """Attention and recurrent layers count as random ops even when their dropout is off."""
    switches = ("dropout_p", "dropout", "train", "training")
    return not any(arguments.get(name) == 0 for name in switches)
