"""Records what an optimizer does to the weights of tapped layers."""

from collections.abc import Callable, Sequence
from typing import Any

from outfeed_layers._backends import tensors
from outfeed_layers._errors import Unrecordable
from outfeed_layers._queue.state import QueueState
from outfeed_layers._step.pending import Kind
from outfeed_layers._step.recorder import Recorder


def begin_update(
    recorder: Recorder,
    gradients: Sequence[Any],
    variables: Sequence[Any],
    values: Sequence[Any] | None,
    scale: Any,
) -> Callable[[Sequence[Any] | None], None]:
    """Record the gradients and norms, and return the function to call after the update.

    In a stateless step, that function takes the weights' new values, as this takes the old ones.
    """
    weights: list[tuple[QueueState, str, int, Any, Any]] = []
    summed: list[tuple[QueueState, str, int]] = []
    for queue in recorder.listening:
        if not (observer := queue.observer) or not observer.wanted.weights:
            continue
        names = {at: name for at, v in enumerate(variables) if (name := observer.weight_name(v))}
        given = [at for at in names if gradients[at] is not None]
        recorder.sent.add(queue)
        try:
            if observer.wanted.sums:
                for at in given:
                    recorder.add(queue, f"{names[at]}_grad", gradients[at], Kind.GRADIENT)
                summed += [(queue, name, at) for at, name in names.items()]
                continue
            totals = tensors.sum_over_replicas([gradients[at] for at in given]) if given else []
            for at, total in zip(given, totals, strict=True):
                gradient = recorder.detach(total)
                gradient = gradient if scale is None else tensors.unscale(gradient, scale)
                if observer.wanted.weight_gradients:
                    recorder.add(queue, f"{names[at]}_grad", gradient, Kind.WEIGHT_GRADIENT)
                recorder.add(
                    queue, f"{names[at]}_grad_norm", tensors.norm(gradient), Kind.WEIGHT_GRADIENT
                )
            for at, name in names.items():
                before = recorder.capture((values or variables)[at])
                weights.append((queue, name, at, before, tensors.norm(before)))
        except Unrecordable:
            observer.refuse(
                "The optimizer updates the weights inside a loop or a branch, and values cannot "
                "leave those. To tap such a step, leave out `weights=True`.",
                "the weights, because the optimizer updates them inside a loop or a branch.",
            )

    @tensors.uncompiled
    def end_update(new_values: Sequence[Any] | None) -> None:
        for queue, name, at in summed:
            value = (new_values or variables)[at]
            recorder.add(queue, f"{name}_updated", value, Kind.WEIGHT_MEASURE)
        for queue, name, at, before, norm in weights:
            change = tensors.norm(recorder.detach((new_values or variables)[at]) - before)
            # A weight that starts at zero, like a bias, is all change in its first update.
            ratio = tensors.ratio(change, norm)
            recorder.add(queue, f"{name}_norm", norm, Kind.WEIGHT_MEASURE)
            recorder.add(queue, f"{name}_update_ratio", ratio, Kind.WEIGHT_MEASURE)

    return end_update
