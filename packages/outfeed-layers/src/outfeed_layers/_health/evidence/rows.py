"""A bounded sample of the batches that a run has seen."""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from outfeed_layers._step.names import named_leaves, with_leaves

_MOST_ROWS = 4096
_MOST_BYTES = 2**25

Array = NDArray[Any]


class Batches:
    """Keeps every Nth batch, and doubles N whenever it holds too much."""

    def __init__(self) -> None:
        self.kept: dict[int, dict[str, Array]] = {}  # By the batch's number.
        self._stride = 1
        self._rows = 0
        self._bytes = 0

    def wants(self, number: int) -> bool:
        return number % self._stride == 0

    def add(self, number: int, arrays: dict[str, Array]) -> None:
        lengths = {len(array) if array.ndim else 0 for array in arrays.values()}
        if len(lengths) != 1 or not (length := lengths.pop()):
            return  # It has no rows that belong together, like a graph's nodes and edges.
        row_bytes = sum(array.nbytes for array in arrays.values()) // length or 1
        most = max(min(_MOST_ROWS, _MOST_BYTES // row_bytes), 1)
        places = np.linspace(0, length - 1, min(length, most)).astype(int)
        self.kept[number] = {name: _widened(array[places]) for name, array in arrays.items()}
        self._rows += len(places)
        self._bytes += len(places) * row_bytes
        while len(self.kept) > 1 and (self._rows > _MOST_ROWS or self._bytes > _MOST_BYTES):
            self._stride *= 2
            self.kept = {at: batch for at, batch in self.kept.items() if self.wants(at)}
            batches = self.kept.values()
            self._rows = sum(len(next(iter(batch.values()))) for batch in batches)
            self._bytes = sum(array.nbytes for batch in batches for array in batch.values())

    def rows(self, structure: Any) -> "Rows":
        """The kept batches, joined. If shapes vary, only those of the commonest shape are used."""
        by_shape: dict[Any, list[dict[str, Array]]] = {}
        for batch in self.kept.values():
            shapes = tuple((name, array.shape[1:]) for name, array in batch.items())
            by_shape.setdefault(shapes, []).append(batch)
        if not by_shape:
            return Rows({}, structure)
        batches = max(by_shape.values(), key=len)
        arrays = {name: np.concatenate([each[name] for each in batches]) for name in batches[0]}
        return Rows(arrays, structure)


@dataclass(frozen=True)
class Rows:
    """Samples in the order in which they came, by names like "x", "x/image" and "y"."""

    arrays: dict[str, Array]
    structure: Any = field(repr=False)  # The batch as a nest, with text in place of its tensors.

    def __len__(self) -> int:
        return len(next(iter(self.arrays.values()), ()))

    def part(self, name: str) -> Any:
        """The nest of "x", "y" or "sample_weight". None if any of it could not be kept."""
        structure = (self.structure or {}).get(name)
        names = [each for each, _ in named_leaves(name, structure)]
        if not names or not all(each in self.arrays for each in names):
            return None
        return with_leaves(structure, (self.arrays[each] for each in names))

    @functools.cached_property
    def inputs(self) -> dict[str, Array]:
        return {name: array for name, array in self.arrays.items() if is_input(name)}

    def take(self, places: Any) -> "Rows":
        return Rows({name: array[places] for name, array in self.arrays.items()}, self.structure)

    def shuffled(self, most: int) -> "Rows":
        return self.take(np.random.default_rng(0).permutation(len(self))[:most])

    def distinct(self) -> "Rows":
        """Without the rows whose inputs came before."""
        first: dict[int, int] = {}
        for row in range(len(self)):
            key = tuple(array[row].tobytes() for array in self.inputs.values())
            first.setdefault(hash(key), row)
        return self.take(np.fromiter(first.values(), int))


def is_input(name: str) -> bool:
    return name.partition("/")[0] == "x"


def is_whole(array: Array) -> bool:
    return bool(array.dtype.kind in "biu" or (array == np.round(array)).all())


def _widened(array: Array) -> Array:
    """NumPy's reductions overflow in float16, and do not know bfloat16."""
    return (
        array.astype(np.float32) if array.dtype.kind not in "biu" and array.itemsize < 4 else array
    )
