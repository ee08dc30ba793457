"""The callback that an entry point adds to every `Trainer`, and Lightning's weight averaging."""

from typing import Any

from lightning.pytorch import Callback, callbacks

from dynbuffer._callback import Hooks
from dynbuffer._errors import UnsupportedError

__all__ = ["EMAWeightAveraging", "WeightAveraging"]


def _needs_newer_lightning(*args: Any, **kwargs: Any) -> Any:
    raise UnsupportedError("Weight averaging needs Lightning 2.6 or later. Upgrade Lightning.")


WeightAveraging: Any = getattr(callbacks, "WeightAveraging", _needs_newer_lightning)
EMAWeightAveraging: Any = getattr(callbacks, "EMAWeightAveraging", _needs_newer_lightning)


class DynamicShapes(Hooks, Callback):
    """Does nothing for a model that has no bank and no dynamic tensor."""
