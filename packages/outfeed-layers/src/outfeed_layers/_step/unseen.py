"""Notices a training loop of the user's own that ran during a tap, and that the tap did not see.

Weights also change when they are loaded, so only the backend's signs of training count.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from outfeed_layers._backends import tensors
from outfeed_layers._compat import keras_optimizers
from outfeed_layers._queue.state import QueueState

_REMEDY = (
    "A step of your own needs `@recorded(model)`, with `jit=...` if it is compiled. If you want no "
    "records of training, leave 'train' out of `phases`."
)


@contextmanager
def noting_unseen_steps(model: Any, queue: QueueState, *, needs_training: bool) -> Iterator[None]:
    """`needs_training` says whether the tap asks for something that only training gives."""
    if "train" not in queue.options.phases or tensors.tracing():
        yield
        return
    counter = keras_optimizers.counter(getattr(model, "optimizer", None))
    with tensors.watch_training(model.trainable_weights, counter) as training:
        yield
    seen = queue.schedule.steps("train")
    calls = queue.schedule.steps("call") if "call" in queue.options.phases else 0
    if calls and seen + calls >= training.steps:
        return  # An eager loop calls the model in each step, and those calls were recorded.
    if queue.diagnostics.missed_fit:
        return
    # A step of the user's own may call its optimizer several times.
    if training.steps > seen and (not seen or not queue.diagnostics.saw_own_step):
        queue.diagnostics.note_gap(
            f"The optimizer took {training.steps} steps during the tap, which saw {seen}. {_REMEDY}"
        )
    elif training.has_run and not seen:
        queue.diagnostics.note_gap(
            f"The model was updated during the tap, which saw no training step. {_REMEDY}"
        )
    elif training.may_have_run and not seen:
        report = queue.diagnostics.note_gap if needs_training else queue.diagnostics.warn_once
        report(
            "The weights were set to new JAX arrays during the tap, which saw no training step. "
            f"If those came from training, it was not recorded. {_REMEDY}"
        )
