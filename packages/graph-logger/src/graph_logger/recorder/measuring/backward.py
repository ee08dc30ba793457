"""Watches the backward pass through hooks on autograd's nodes, on whichever thread it runs."""

import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from graph_logger.recorder import compat, ops
from graph_logger.recorder.measuring.timing import Clock, Timing
from graph_logger.recorder.steps import BadGradient, Step
from graph_logger.recorder.values import summary

# These only hand on a view of their gradient, at no cost. They are a sixth of BERT's nodes.
_FREE = frozenset({"TBackward0", "TransposeBackward0", "PermuteBackward0"})
_REARRANGING = re.compile(r"(View|UnsafeView|ReshapeAlias|Clone)Backward0")

_Gradients = Sequence[Tensor | None]
_Origin = tuple[Step, BadGradient]


@dataclass(slots=True, eq=False)
class _Watched:
    """What is known of one autograd node. It is kept in the node's `metadata`.

    Attributes:
        step: The step that the node is the backward pass of; None if it is from before the pass.
        targets: Where each of its gradients goes.
        leaf: Gives the tensor whose `.grad` it adds to, if it is such a node.
        checkpoint: The steps that a checkpoint may run again while the node runs.
        sources: How many nodes hand it a gradient.
        origin: Where a non-finite gradient that it was handed began.
    """

    step: Step | None
    name: str = ""
    targets: list["_Watched | None"] = field(default_factory=list)
    leaf: Callable[[], Tensor | None] | None = None
    checkpoint: list[Step] | None = None
    sources: int = 0
    had_gradient: bool = False
    origin: _Origin | None = None
    timing: Timing | None = None
    recomputation: "_Recomputation | None" = None


class BackwardWatch:
    """Times each autograd node, follows its memory, and finds where a gradient goes bad."""

    def __init__(self, clock: Clock, safely: Callable[..., None]) -> None:
        self.clock = clock
        self.safely = safely
        self._key = object()
        self._hooks: list[RemovableHandle] = []
        self._lasting_notes: list[dict[Any, Any]] = []
        self._checkpoints_running: list[_Watched] = []
        self._bad_leaves: set[int] = set()

    def leave_out(self, tensor: Tensor) -> None:
        """Watch nothing behind a tensor that the pass was given."""
        node: Any = compat.innermost(tensor).grad_fn
        if node is not None:
            node.metadata.setdefault(self._key, _Watched(None))

    def new_nodes(self, tensors: list[Tensor]) -> list[Any]:
        """The unwatched nodes behind the tensors. Each must be passed to `watch`."""
        pending: list[Any] = [compat.innermost(tensor).grad_fn for tensor in tensors]
        found = []
        while pending:
            node = pending.pop()
            if node is None or self._key in node.metadata:
                continue
            pending += [target for target, _ in node.next_functions]
            if (name := node.name()) not in _FREE:
                node.metadata[self._key] = _Watched(None, name)
                found.append(node)
        return found

    def _watched_at(self, node: Any) -> _Watched | None:
        """What is known of the first node from this one on that is watched."""
        while node is not None and self._key not in node.metadata:
            node = node.next_functions[0][0]
        return None if node is None else node.metadata[self._key]

    def watch(self, node: Any, step: Step, checkpoint: list[Step] | None) -> None:
        """Count the node as the backward pass of the step."""
        watched: _Watched = node.metadata[self._key]
        watched.step = step
        watched.checkpoint = checkpoint
        watched.targets = [self._watched_at(target) for target, _ in node.next_functions]
        for target in filter(None, watched.targets):
            target.sources += 1
        if hasattr(node, "variable"):
            leaf = node.variable
            # `swap_tensors` refuses a parameter that has a weak reference.
            watched.leaf = (lambda: leaf) if isinstance(leaf, nn.Parameter) else ref(leaf)
            watched.checkpoint = None
            self._lasting_notes.append(node.metadata)  # DDP keeps such nodes for the whole run.
        self._hooks.append(node.register_prehook(partial(self.safely, self._before, watched)))
        self._hooks.append(node.register_hook(partial(self.safely, self._after, watched)))

    def close(self, *, raised: bool) -> None:
        """Remove the hooks. If the pass raised, mark the step whose backward pass was running."""
        unfinished = [timing for timing in self.clock.open if timing.phase == "backward"]
        if raised and unfinished and (step := unfinished[-1].step) and step.measurement:
            step.measurement.raised_in_backward = unfinished[-1].name
        self.clock.open.clear()
        while self._hooks:
            self._hooks.pop().remove()
        while self._lasting_notes:
            self._lasting_notes.pop().pop(self._key, None)

    def _before(self, watched: _Watched, gradients: _Gradients) -> None:
        # Autograd puts the thread's modes back after each node, even one that raises.
        self.clock.pause()
        given = [gradient for gradient in gradients if gradient is not None]
        self.clock.memory.note(given)  # The sum of several gradients may be a new tensor.
        if watched.leaf and (leaf := watched.leaf()) is not None:
            watched.had_gradient = leaf.grad is not None
        if watched.checkpoint is not None:
            watched.recomputation = _Recomputation(self, watched.checkpoint)
            compat.join_mode_stack(watched.recomputation)
            self._checkpoints_running.append(watched)
        watched.timing = Timing(self.clock, watched.name, "backward", watched.step, given)

    def _after(self, watched: _Watched, gradients: _Gradients, given: _Gradients) -> None:
        if watched.timing is not None:
            watched.timing.stop()
        if watched.recomputation is not None:
            compat.leave_mode_stack(watched.recomputation)
            self._checkpoints_running.remove(watched)
            watched.recomputation = None
        self.clock.memory.note(ops.flat_tensors(gradients), ops.flat_tensors(given))
        if watched.leaf is None:
            self._pass_on(watched, gradients)
        elif (leaf := watched.leaf()) is not None and leaf.grad is not None:
            self._check_leaf(watched, leaf)
        watched.origin = None
        self.clock.resume()

    def _pass_on(self, watched: _Watched, gradients: _Gradients) -> None:
        assert watched.step is not None
        outer = self._checkpoints_running[-1] if self._checkpoints_running else None
        inherited = watched.origin or (outer and outer.origin)
        if not inherited and _REARRANGING.fullmatch(watched.name):
            return  # Its input was checked already, and reading a weight's gradient is slow.
        for target, gradient in zip(watched.targets, gradients, strict=False):
            if target is None or gradient is None or not (kinds := summary(gradient).non_finite):
                continue
            origin = inherited or (watched.step, BadGradient(watched.name, kinds, gradient.dtype))
            leaf = target.leaf and target.leaf()
            if outer and leaf is not None and not isinstance(leaf, nn.Parameter):
                outer.origin = outer.origin or origin  # It leaves a reentrant checkpoint.
            elif target.leaf or target.step is None:
                _blame(origin)
            # A gradient that has not reached a leaf may yet be masked out, and do no harm.
            target.origin = target.origin or origin

    def _check_leaf(self, watched: _Watched, leaf: Tensor) -> None:
        """The real `.grad` can also go bad in a sum that overflows, or in a hook."""
        assert leaf.grad is not None
        assert watched.step is not None
        if not watched.had_gradient:  # Autograd may have had to copy what it was given.
            self.clock.memory.note([leaf.grad])
        may_have_changed = watched.had_gradient or watched.sources > 1 or _has_own_hooks(leaf)
        if watched.origin is None and not may_have_changed:
            return
        is_unexplained = watched.origin is None and isinstance(leaf, nn.Parameter)
        if is_unexplained and id(leaf) not in self._bad_leaves:
            if kinds := summary(leaf.grad).non_finite:
                _blame((watched.step, BadGradient("AccumulateGrad", kinds, leaf.grad.dtype)))
                self._bad_leaves.add(id(leaf))
        elif isinstance(leaf, nn.Parameter):
            self._bad_leaves.add(id(leaf))


def _has_own_hooks(leaf: Tensor) -> bool:
    """Whether it has more hooks than the recorder's one, which sees a gradient arrive."""
    return compat.count_gradient_hooks(leaf) > 1


def _blame(origin: _Origin) -> None:
    step, bad = origin
    if step.measurement is not None:
        step.measurement.bad_gradient = bad


class _Recomputation(TorchFunctionMode):
    """Sees the ops that a checkpoint runs again, and credits each to its first run's step."""

    def __init__(self, watch: BackwardWatch, steps: list[Step]) -> None:
        super().__init__()
        self._watch = watch
        self._steps = steps
        self._position = 0
        self._previous: Step | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        op = ops.describe(func)
        if op.in_python:
            kwargs = {**kwargs, **compat.dropped_arguments(func, args, kwargs, sys._getframe(1))}
        if op.backward:
            self._watch.safely(self._watch_nodes, None, [], args[0])
        if op.query or op.backward:
            return func(*args, **kwargs)
        step = None
        if self._position < len(self._steps) and self._steps[self._position].op == op.name:
            step = self._steps[self._position]
            self._position += 1
        clock = self._watch.clock
        with compat.unobserved():
            inputs = ops.flat_tensors((args, kwargs))
            timing = Timing(clock, op.name, "recompute", step, inputs)
        try:
            result = func(*args, **kwargs)
        except BaseException:  # A checkpoint stops its recomputation early with an exception.
            timing.stop()
            clock.resume()
            raise
        timing.stop()
        self._watch.safely(self._note, timing, inputs, result)
        clock.resume()
        return result

    def _note(self, timing: Timing, inputs: list[Tensor], result: Any) -> None:
        timing.note_result(result)
        self._watch_nodes(timing.step, inputs, result)
        self._previous = timing.step or self._previous

    def _watch_nodes(self, step: Step | None, inputs: list[Tensor], result: Any) -> None:
        """A reentrant checkpoint runs its own backward pass through what it has recomputed."""
        step = step or self._previous
        if step is None or not self._steps[0].recomputed:
            return
        for node in self._watch.new_nodes(ops.flat_tensors(result)):
            # A custom function gets its node after its last op.
            is_function = isinstance(node, torch.autograd.function.BackwardCFunction)
            self._watch.watch(node, self._previous or step if is_function else step, None)
            if not is_function and not compat.saved_tensor_hooks_are_on():
                self._watch.clock.memory.note(compat.saved_tensors(node), inputs)
