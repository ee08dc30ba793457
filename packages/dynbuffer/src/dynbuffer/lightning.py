"""The callback that an entry point adds to every `Trainer`, and Lightning's weight averaging."""

from contextlib import suppress

from lightning.pytorch import Callback

from dynbuffer._callback import Hooks

with suppress(ImportError):  # Lightning 2.5 has no weight averaging.
    from lightning.pytorch.callbacks import EMAWeightAveraging, WeightAveraging

__all__ = ["EMAWeightAveraging", "WeightAveraging"]


class DynamicShapes(Hooks, Callback):
    """Does nothing for a model that has no bank and no dynamic tensor."""
