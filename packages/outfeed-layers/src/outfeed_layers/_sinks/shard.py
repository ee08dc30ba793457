"""The format of one shard. `docs/formats.md` describes it."""

import io
import json
import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from outfeed_layers._errors import OutfeedError
from outfeed_layers._record import Record
from outfeed_layers._statistics import Statistics

FORMAT = 3
_READABLE = (1, 2, 3)
_INDEX = "outfeed_index"
_BYTES_PER_VALUE = 256  # Its share of the index, so that shards of statistics fill up too.
# A damaged archive fails in any of these ways, depending on where the damage lies.
_DAMAGE = (
    AttributeError,
    BadZipFile,
    EOFError,
    KeyError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
    zlib.error,
)


def stored_bytes(record: Record) -> int:
    def held(value: Any) -> int:
        if isinstance(value, Statistics):
            return 8 * (len(value.histogram) + len(value.unit_nonzeros))
        return getattr(value, "nbytes", 0)

    notes = sum(map(len, record.left_out))
    return notes + sum(held(value) + _BYTES_PER_VALUE for value in record.values())


def write_shard(path: Path, records: list[Record]) -> None:
    arrays: dict[str, Any] = {}
    index = {
        "format": FORMAT,
        "records": [
            {
                "step": int(record.step),
                "phase": record.phase,
                "epoch": None if record.epoch is None else int(record.epoch),
                "loss_scale": record.loss_scale,
                **({"left_out": record.left_out} if record.left_out else {}),
                "values": [
                    {"name": name, "gradient": name in record.gradients, **_encode(value, arrays)}
                    for name, value in record.items()
                ],
            }
            for record in records
        ],
    }
    arrays[_INDEX] = np.frombuffer(json.dumps(index).encode(), np.uint8)
    try:
        with ZipFile(path, "w") as archive:
            for member, array in arrays.items():
                with archive.open(f"{member}.npy", "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, array, allow_pickle=False)
    except Exception as error:
        # An archive that was interrupted fails to close, which must not hide the interrupt.
        if isinstance(error.__context__, KeyboardInterrupt):
            raise error.__context__ from None
        raise


def read_shard(path: Path) -> Iterator[Record]:
    with path.open("rb") as file:
        try:
            with ZipFile(file) as archive:
                yield from _records(archive, path)
        except OutfeedError:
            raise
        except _DAMAGE as error:
            raise OutfeedError(
                f"{path} is damaged or is not an outfeed shard ({error}). "
                "Move it away to read the other shards."
            ) from error


def _read_array(archive: ZipFile, member: str) -> NDArray[Any]:
    """Read the whole member, so that its checksum is verified. `numpy.load` may stop short."""
    checked = archive.read(f"{member}.npy")
    array: NDArray[Any]
    try:
        array = np.lib.format.read_array(io.BytesIO(checked), allow_pickle=False)
    except SystemError:
        # NumPy parses the header with `ast`. Python 3.11 fails in that if a garbage collection
        # lets other code parse meanwhile (CPython's gh-106905). That collection is now over.
        array = np.lib.format.read_array(io.BytesIO(checked), allow_pickle=False)
    array.flags.writeable = False
    return array


def _records(archive: ZipFile, path: Path) -> Iterator[Record]:
    if f"{_INDEX}.npy" not in archive.namelist():
        raise OutfeedError(f"{path} was not written by `NpzSink`. Try `numpy.load`.")
    index = json.loads(_read_array(archive, _INDEX).tobytes())
    if index["format"] not in _READABLE:
        raise OutfeedError(
            f"{path} is in format {index['format']!r}, and this release reads up to "
            f"format {FORMAT}. Upgrade outfeed-layers."
        )
    for entry in index["records"]:
        yield Record(
            {value["name"]: _decode(value, archive) for value in entry["values"]},
            step=entry["step"],
            phase=entry["phase"],
            epoch=entry.get("epoch"),
            gradients=[value["name"] for value in entry["values"] if value["gradient"]],
            loss_scale=entry["loss_scale"],
            left_out=entry.get("left_out", ()),
        )


def _encode(value: Any, arrays: dict[str, Any]) -> dict[str, Any]:
    if isinstance(value, Statistics):
        fields = vars(value).items()  # JSON has no NaN.
        return {"statistics": {k: None if v != v else v for k, v in fields if k != "epoch"}}
    array = np.asarray(value)
    member = f"array_{len(arrays)}"
    # `.npy` has no name for bfloat16 and similar types, so their bits are stored.
    arrays[member] = array.view(f"u{array.itemsize}") if array.dtype.isbuiltin == 2 else array
    return {"array": member, "dtype": array.dtype.name}


def _decode(entry: dict[str, Any], archive: ZipFile) -> Any:
    if "statistics" in entry:
        fields: dict[str, Any] = {
            name: math.nan if value is None else tuple(value) if isinstance(value, list) else value
            for name, value in entry["statistics"].items()
        }
        return Statistics(**fields)
    array = _read_array(archive, entry["array"])
    if array.dtype.name != entry["dtype"]:
        array = array.view(getattr(ml_dtypes, entry["dtype"]))
    return array
