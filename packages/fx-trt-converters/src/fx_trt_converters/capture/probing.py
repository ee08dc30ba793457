"""Runs the model to find what tracing cannot see: its paths at sizes 0 and 1, and its state."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from ..errors import InputError, StateError, TraceError
from ..program.comparison import compare, default_atol, default_rtol
from ..program.eager import call_model, on_the_examples, repeatable, run_graph, run_model
from ..program.examples import variations
from ..program.profile import Point, spell_sizes
from ..program.program import Program
from ..program.shared_state import SharedState
from ..program.state import Snapshot, preserved

_MAX_COMBINED = 3
"""With up to this many small axes, every combination of them is tried."""
_DRAWS = 32


def probe_state(program: Program) -> None:
    """Refuse a model whose result may depend on its earlier calls, and note any other change."""
    model = program.model
    assert model is not None
    examples = program.inputs_at()
    with preserved(model) as snapshot, on_the_examples():
        call_model(program, examples)
        changed = snapshot.changes()
    varied = next(variations(examples))
    # NaN reaches every result that reads it, as through a running maximum that no input raises.
    poisoned = [torch.full_like(x, math.nan) if x.is_floating_point() else x for x in varied]
    for earlier, later in ((examples, varied), (varied, examples), (poisoned, examples)):
        with suppress(InputError):
            _refuse_memory(program, earlier, later)
    if changed:
        program.notes.append(
            f"The model changes {_listed(changed)} when it runs, and its next result does not "
            "depend on that. The converted one keeps no such attributes."
        )


def _refuse_memory(
    program: Program, earlier: Sequence[torch.Tensor], later: Sequence[torch.Tensor]
) -> None:
    """Call the model twice with `earlier`. What it reads must then be at rest, and be harmless."""
    model = program.model
    assert model is not None
    with preserved(model) as snapshot:
        before = SharedState(model)
        call_model(program, earlier)
        shared, attributes = SharedState(model), Snapshot(model)
        changed = snapshot.changes() or shared.changed_since(before)
        if not changed:
            return
        call_model(program, earlier)
        advanced = Snapshot(model).advanced_since(attributes)
        advanced += SharedState(model).changed_since(shared)
        advanced = [path for path in dict.fromkeys(advanced) if not shared.is_only_recorded(path)]
        actual = [torch.as_tensor(x).clone() for x in call_model(program, later)]
    if not _agree(program, actual, run_model(program, later)):
        raise StateError(
            f"The model changes {_listed(changed)} when it runs, and a later call gives another "
            "result. An engine keeps no state between calls, so pass the state in and return it."
        )
    if advanced:
        raise StateError(
            f"The model changes {_listed(advanced)} when it runs, and again in every call, so a "
            "later call may take another path. An engine keeps no state, so keep it outside the "
            "model."
        )


def probe_draws(program: Program) -> None:
    """Refuse a model whose result depends on its random draws. Many draw only for training."""
    examples = program.inputs_at()
    with on_the_examples():
        first = run_model(program, examples)
        if not all(_agree(program, run_model(program, examples), first) for _ in range(_DRAWS)):
            raise TraceError(
                "The model draws random numbers from Python or NumPy, and its result depends on "
                "them. An engine would keep one draw for ever, so pass them in as an argument."
            )


def _listed(paths: Sequence[str]) -> str:
    return ", ".join(f"'{path}'" for path in paths[:5])


def probe_small_sizes(program: Program) -> None:
    """`torch.export` assumes that every dynamic size is at least 2, and takes branches to match.

    So the graph is compared with the model at each smaller size that the profile allows.
    """
    profile = program.profile
    base = {axis: min(max(low, 2), high) for axis, (low, _, high) in profile.axes.items()}
    for size in (1, 0):
        small = [axis for axis, (low, _, _) in profile.axes.items() if low <= size]
        counts = range(1, len(small) + 1) if len(small) <= _MAX_COMBINED else (1, len(small))
        for count in counts:
            for group in itertools.combinations(small, count):
                if all(profile.axes[axis][0] <= size for axis in group):
                    _probe(program, base, group, size)


def _probe(program: Program, base: Point, group: Sequence[str], size: int) -> None:
    profile = program.profile
    if size == 1 and program.model is None:
        return
    agrees = _agrees_at(program, base | dict.fromkeys(group, size))
    if agrees or (agrees is None and (size == 1 or len(group) > 1)):
        return
    if not _agrees_at(program, base):  # The cause is not this size, so try the examples' own.
        base = {axis: max(usual, 2) for axis, usual in profile.at(1).items()}
        agrees = _agrees_at(program, base | dict.fromkeys(group, size))
        if agrees or (agrees is None and size == 1) or not _agrees_at(program, base):
            return
    cause = "fails" if agrees is None else "takes another path than the traced one"
    leave_out(program, group, size, cause)


def leave_out(program: Program, group: Sequence[str], size: int, cause: str) -> None:
    """Start one of the axes above `size`. That is an error if the user has asked for size 1."""
    profile = program.profile
    where = spell_sizes(dict.fromkeys(group, size))
    raised = [axis for axis in group if size == 0 or axis in profile.below_export]
    raised = [axis for axis in raised if profile.axes[axis][1] > size]
    if not raised:
        raise TraceError(
            f"At {where} the model {cause}, and an engine is one fixed graph. Give that axis "
            f"`min={size + 1}` and convert size {size} on its own, or write the model without "
            "the branch on that size."
        )
    profile.axes[raised[0]] = (size + 1, *profile.axes[raised[0]][1:])
    if program.model is not None:  # An exported program's axes start later, with their own note.
        program.notes.append(
            f"Axis '{raised[0]}' starts at {size + 1}: at {where} the model {cause}."
        )


def _agrees_at(program: Program, point: Point) -> bool | None:
    """Whether the graph gives what the model gives. None if either cannot run at these sizes."""
    tensors = program.inputs_at(point)
    try:
        with repeatable():
            traced = run_graph(program, tensors)
        return program.model is None or _agree(program, traced, run_model(program, tensors))
    except InputError:
        return None


def _agree(program: Program, actual: Sequence[Any], expected: Sequence[Any]) -> bool:
    if len(actual) != len(expected):
        return False
    rtol = default_rtol(program.dtypes)
    return all(
        compare(a, e, rtol, program.rounding_step(node) + default_atol(e)).within_tolerance
        for node, a, e in zip(program.outputs, actual, expected, strict=False)
    )
