"""Names in pickles of earlier releases whose modules no longer exist."""

import sys

from dynbuffer._load.declare import DynamicBufferMixin, DynamicBufferModule  # noqa: F401
from dynbuffer._load.declare import Loader as _Loader  # noqa: F401


def IgnoredByDDP(names: list[str], banks: object) -> list[str]:
    """Version 2's list of the buffers that DDP leaves alone."""
    return names


def warn_of_own_buffers(*_: object) -> None:
    """A hook of version 2, which has nothing left to do."""


pass_on_plain_buffers = warn_of_own_buffers

for _name in "_module", "_bank.buffers", "_distributed.per_rank":
    sys.modules[f"dynbuffer.{_name}"] = sys.modules[__name__]
