"""The callback for the separate `pytorch_lightning` package, which has its own base class."""

from pytorch_lightning import Callback

from dynbuffer._callback import Hooks


class DynamicShapes(Hooks, Callback):
    """Does nothing for a model that has no bank and no dynamic tensor."""
