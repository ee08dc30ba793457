"""Situations that the frameworks mark only by the functions on the call stack.

None of them has a public flag for these.
"""

import sys
from collections.abc import Iterator
from types import FrameType

from outfeed_layers._record import Phase

_EXPORTERS = (
    "keras.src.export",
    "tensorflow.lite",
    "tensorflow.python.saved_model",
    "tf2onnx",
    "torch.export",
    "torch.onnx",
)
_TORCH_COMPILERS = ("torch._dynamo.backends.cudagraphs", "torch._inductor")
_STEPS: dict[str, Phase] = {
    "train_step": "train",
    "test_step": "evaluate",
    "predict_step": "predict",
}


def exporting() -> bool:
    return any(_module(frame).startswith(_EXPORTERS) for frame in _frames())


def phase() -> Phase | None:
    """The phase of the Keras step that is running. AutoGraph gives its function a prefix."""
    names = (frame.f_code.co_name.removeprefix("tf__") for frame in _frames())
    return next((_STEPS[name] for name in names if name in _STEPS), None)


def in_callback() -> bool:
    """Whether a Keras callback has made this call itself, and not through `predict` or the like."""
    modules = (_module(frame) for frame in _frames())
    return "keras.src.callbacks.callback_list" in modules and phase() is None


def in_torch_compile() -> bool:
    return any(_module(frame).startswith(_TORCH_COMPILERS) for frame in _frames())


def in_tensorflow_transform() -> bool:
    """`tf.recompute_grad` and `tf.vectorized_map` trace a stand-in into the step's own graph."""
    return any(
        frame.f_code.co_qualname.startswith("recompute_grad.")
        or _module(frame).startswith("tensorflow.python.ops.parallel_for")
        for frame in _frames()
    )


def in_jax_gradient() -> bool:
    """The tracers do not show it inside a `jax.jit` that is itself differentiated."""
    return any(_module(frame) == "jax._src.interpreters.ad" for frame in _frames())


def in_rnn_loop() -> bool:
    """Even where the loop is not compiled, Keras calls the cell once more, to learn its shape."""
    return any(
        frame.f_code.co_name == "rnn"
        and _module(frame).startswith("keras.src.backend")
        and not frame.f_locals["unroll"]
        for frame in _frames()
    )


def _frames() -> Iterator[FrameType]:
    # Starts at the caller: a generator that held its own frame would be a reference cycle.
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
