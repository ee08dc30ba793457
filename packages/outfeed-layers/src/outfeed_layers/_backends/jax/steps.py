"""`interface.Steps` for JAX: Keras's step, with extra outputs through `jit` and `scan`."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import keras
from numpy.typing import NDArray

from outfeed_layers._backends.interface import Build, NewRecorder, RecordingFunction
from outfeed_layers._backends.jax.tensors import to_numpy
from outfeed_layers._compat import keras_jax
from outfeed_layers._record import Phase


def builder(model: Any, phase: Phase, make_stock: Callable[[], Any]) -> Build:
    # The shardings are read from the variables, which are empty once the steps have begun.
    return functools.partial(_build, model, phase, keras_jax.out_shardings(model, phase))


def _build(
    model: Any, phase: Phase, shardings: Any, new_recorder: NewRecorder
) -> RecordingFunction:
    step = keras_jax.stock_step(model, phase)
    count = model.steps_per_execution
    compiles = model.jit_compile and not model.run_eagerly
    jit = functools.partial(jax.jit, donate_argnums=0, out_shardings=shardings)

    def recorded(state: Any, data: Any) -> tuple[Any, Any]:
        with new_recorder(data, state[:2]) as recorder:
            outputs, state = step(state, data)
            return (outputs, recorder.finish(outputs)), state

    one_step = jit(recorded) if compiles else recorded

    def scanned(state: Any, stack: Any) -> tuple[Any, Any]:
        state, (outputs, extras) = jax.lax.scan(lambda *args: one_step(*args)[::-1], state, stack)
        keep = _merge_leading_axes if phase == "predict" else operator.itemgetter(-1)
        return (jax.tree.map(keep, outputs), extras), state

    all_steps = jit(scanned)

    def one_by_one(state: Any, batches: list[Any]) -> tuple[Any, list[Any]]:
        results = []
        for batch in batches:
            result, state = one_step(state, batch)
            results.append(result)
        outputs, all_extras = zip(*results, strict=True)
        if phase == "predict" and len(outputs) > 1:
            joined = jax.tree.map(lambda *parts: jnp.concatenate(parts), *outputs)
            return (joined, state), list(all_extras)
        return (outputs[-1], state), list(all_extras)

    def function(state: Any, iterator: Any) -> tuple[Any, list[Any]]:
        data = next(iterator)
        if count == 1:
            (outputs, extras), state = one_step(state, data)
            return (outputs, state), [extras]
        if not keras_jax.STACKS_BATCHES:
            return one_by_one(state, [data, *itertools.islice(iterator, count - 1)])
        if keras_jax.is_batch_list(data):
            return one_by_one(state, data)
        length = len(keras.tree.flatten(data)[0])
        if not compiles or length != count:
            return one_by_one(
                state, [jax.tree.map(operator.itemgetter(step), data) for step in range(length)]
            )
        (outputs, extras), state = all_steps(state, data)
        return (outputs, state), [
            {key: [_Row(stack, step) for stack in stacks] for key, stacks in extras.items()}
            for step in range(count)
        ]

    return function


def rescue(model: Any, phase: Phase, arguments: tuple[Any, ...], result: Any) -> None:
    state = arguments[0] if result is None else result[1]
    if not any(leaf.is_deleted() for leaf in jax.tree.leaves(state) if isinstance(leaf, jax.Array)):
        keras_jax.restore_state(model, phase, state)


def _merge_leading_axes(stack: Any) -> Any:
    return stack.reshape(stack.shape[0] * stack.shape[1], *stack.shape[2:])


class _Row:
    """One step of a scan's stacked output. The stack goes to the host once, and is cut there."""

    def __init__(self, stack: Any, step: int) -> None:
        self._stack = stack
        self._step = step
        self.shape = stack.shape[1:]
        self.nbytes = stack.nbytes // len(stack)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return to_numpy(self._stack)[self._step, ...]
