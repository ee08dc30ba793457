"""Records the gradients that an optimizer is about to apply."""

from collections.abc import Sequence
from typing import Any

import keras

from outfeed_layers import _feed
from outfeed_layers._backends import tensors
from outfeed_layers._channel import Channel
from outfeed_layers._errors import OutfeedError, Unrecordable
from outfeed_layers._internals import keras_optimizers
from outfeed_layers._parcel import Kind


@tensors.uncompiled
def record_weight_gradients(
    channel: Channel,
    optimizer: Any,
    gradients: Sequence[Any],
    variables: Sequence[Any] | None,
    *,
    scale: Any,
    accumulated: bool,
) -> None:
    """Enqueue the gradients, summed over the replicas and divided by the loss `scale`."""
    recorder = _feed.recorder_for(channel)
    if _feed.is_rehearsal() or (recorder and channel not in recorder.listening):
        return
    if variables is None:
        variables = keras_optimizers.trained_variables(optimizer)
    chosen = [
        (name, gradient, variable)
        for gradient, variable in zip(gradients, variables, strict=False)
        if channel.accepts(name := _name_of(variable)) and gradient is not None
    ]
    if not chosen or not (recorder or _feed.reaches_host(channel)):
        return

    values = tensors.sum_over_replicas([gradient for _, gradient, _ in chosen])
    if scale is not None:
        values = [tensors.unscale(value, scale) for value in values]
    kind = Kind.WEIGHT_GRADIENT
    if accumulated and (steps := optimizer.gradient_accumulation_steps):
        kind = Kind.ACCUMULATED_GRADIENT
        values = [
            keras.ops.add(value, keras_optimizers.accumulated_gradient(optimizer, variable)) / steps
            for value, (_, _, variable) in zip(values, chosen, strict=True)
        ]
        updates = keras.ops.equal((keras_optimizers.calls_so_far(optimizer) + 1) % steps, 0)
        if recorder:
            try:
                recorder.update_flags[channel] = recorder.capture(updates)
            except Unrecordable as reason:
                raise OutfeedError(f"OutfeedOptimizer {reason}") from None
        elif not updates:
            return

    for (name, _, _), value in zip(chosen, values, strict=True):
        _feed.stage(channel, name, value, kind)
    _feed.send(channel)


def _name_of(variable: Any) -> str:
    return f"{getattr(variable, 'path', None) or variable.name}_grad"
