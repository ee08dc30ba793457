"""Check a bank's entries in a checkpoint, and gather or share out the rows of local banks."""

from collections.abc import Collection
from typing import Any

from dynbuffer import _compat
from dynbuffer._bank import sync
from dynbuffer._bank.channel import Group, channel_of
from dynbuffer._bank.checks import count_rows
from dynbuffer._bank.saved import HEADER, Header, Part, column_names
from dynbuffer._bank.store import Columns, State, length, sliced
from dynbuffer._errors import InvalidValueError
from dynbuffer._load.declare import saved_slots
from dynbuffer._load.tensors import compact


def broadcast_names(bank: Any) -> list[str]:
    """The bank's entries in the checkpoint of rank 0, if `set_model_state_dict` broadcasts one."""
    call = _compat.dcp_set_arguments()
    options = call.get("options")
    if not (options and options.broadcast_from_rank0 and (channel := channel_of(None))):
        return []
    slots = saved_slots(call["model"], call["model_state_dict"]).values()
    with channel.meeting("set_model_state_dict"):
        return list(channel.exchange([name for module, name in slots if module is bank])[0])


def check_whole(columns: Columns, header: Header, expected: Collection[str]) -> None:
    lacking = column_names([name for name in expected if name not in columns])
    if count_rows(columns) and (lacking or header.columns > len(columns) - 1):
        raise InvalidValueError(
            f"the checkpoint has rows, but not the columns {lacking or 'that were saved with them'}"
            f". It has {column_names(columns)}. Some loaders pass on only the keys that a model "
            "has: name the columns in advance, as in MemoryBank(columns=['labels']). To add "
            "columns, load into a bank without them, and append its rows."
        )


def gathered_entries(state: State, group: Group, call: str) -> Columns:
    columns = {name: compact(column).cpu() for name, column in state.columns.items()}
    parts = [Part(state.size, state.seen, state.seed)]
    if channel := channel_of(group):
        with channel.meeting(call):
            parts = [Part(*part) for part in channel.exchange(parts[0])]
            columns = sync.all_rows(channel, columns, channel.exchange(sync.layout(columns)))
    seen = sum(part.seen for part in parts)
    header = Header(seen, parts[0].seed, columns=len(columns) - 1, parts=parts)
    return {**columns, HEADER: header.write()}


def own_share(columns: Columns, header: Header, rank: int, world: int) -> tuple[Columns, Header]:
    """The rows that this rank saved, or an even share at another world size."""
    parts = header.parts
    total = sum(part.size for part in parts)
    if total != length(columns):
        raise InvalidValueError(f"the ranks saved {total} rows, but there are {length(columns)}.")
    if len(parts) == world:
        start = sum(part.size for part in parts[:rank])
        stop = start + parts[rank].size
        seen = parts[rank].seen
    else:
        start = total * rank // world
        stop = total * (rank + 1) // world
        all_seen = sum(part.seen for part in parts)
        seen = all_seen * stop // total - all_seen * start // total if total else 0
    # A slice would keep the rows of all ranks alive.
    share = {name: compact(t) for name, t in sliced(columns, start, stop).items()}
    return share, Header(seen, parts[rank % len(parts)].seed)
