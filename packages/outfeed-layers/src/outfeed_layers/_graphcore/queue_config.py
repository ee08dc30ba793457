"""How a queue's options are stored with a layer or optimizer in a `.keras` file."""

import dataclasses
import itertools
import uuid
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from outfeed_layers._errors import OutfeedError
from outfeed_layers._queues import MaybeOutfeedQueue, OutfeedQueue

FORMAT = 1

_identities: WeakKeyDictionary[OutfeedQueue, str] = WeakKeyDictionary()
_restored: WeakValueDictionary[str, OutfeedQueue] = WeakValueDictionary()
_members: WeakKeyDictionary[OutfeedQueue, set[int]] = WeakKeyDictionary()
_member_numbers = itertools.count()


def new_member() -> int:
    """A number that tells a layer or optimizer from the others that share its queue."""
    return next(_member_numbers)


def queue_to_config(queue: OutfeedQueue, member: int) -> dict[str, Any]:
    """The queue's options and identity. Its records are not saved."""
    options = queue._state.options
    filters = queue._state.filters
    config = {
        "format": FORMAT,
        "id": _identities.setdefault(queue, uuid.uuid4().hex),
        "member": member,
        **dataclasses.asdict(options),
        "outfeed_mode": options.outfeed_mode.value,
        "phases": list(options.phases),
    }
    if isinstance(queue, MaybeOutfeedQueue):
        config["filters"] = None if filters is None else list(filters)
    return config


def queue_from_config(config: dict[str, Any]) -> OutfeedQueue:
    """A new queue, shared by the layers that shared the saved one.

    Keras restores layers one by one, with no sign of where one model ends. A member that has
    already been given the restored queue must belong to another copy, which gets its own.
    """
    options = dict(config)
    if (version := options.pop("format", None)) != FORMAT:
        raise OutfeedError(
            f"The model's outfeed queue is saved in format {version!r}, and this release reads "
            f"format {FORMAT}. Upgrade outfeed-layers."
        )
    identity = options.pop("id")
    member = options.pop("member")
    queue = _restored.get(identity)
    if queue is None or member in _members[queue]:
        queue = (MaybeOutfeedQueue if "filters" in options else OutfeedQueue)(**options)
        _restored[identity] = queue
        _members[queue] = set()
    _members[queue].add(member)
    return queue
