"""Reading `.npy` and `.npz` files a block of rows at a time."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

from onnx_quant_prep.errors import InputError, first_line
from onnx_quant_prep.io.files import first_bytes
from onnx_quant_prep.model import Array

SUFFIXES = (".npy", ".npz")
_DAMAGE = (
    SyntaxError,
    TokenError,
    ValueError,
    EOFError,
    zipfile.BadZipFile,
    zlib.error,
    NotImplementedError,
    RuntimeError,
)


@contextmanager
def _reading(label: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read the samples {label}: {error.strerror or error}.") from error
    except _DAMAGE as error:
        raise InputError(
            f"{label} is truncated or is not a NumPy file ({first_line(error)}). "
            "Save it again with numpy.savez."
        ) from error


class StoredArray:
    """An array in a file, whose rows are read in order."""

    def __init__(self, file: IO[bytes], size: int, label: str) -> None:
        self._file = file
        self._label = label
        first = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
        self.shape, self._column_major, self._dtype = read_header(file)
        if self._dtype.hasobject:
            raise InputError(
                f"{label} holds pickled Python objects, which are never loaded. Save arrays of "
                "numbers; rows of different lengths go in separate files of one folder."
            )
        needed = math.prod(self.shape) * self._dtype.itemsize
        if needed > size or min(self.shape, default=0) < 0:
            raise ValueError(f"its {size:,} bytes cannot hold the shape {list(self.shape)}")
        self._whole: Array | None = None

    def whole(self) -> Array:
        if self._whole is None:
            flat = self._read(math.prod(self.shape))
            self._whole = flat.reshape(self.shape, order="F" if self._column_major else "C")
        return self._whole

    def rows(self, start: int, stop: int) -> Array:
        if self._column_major:
            return self.whole()[start:stop]
        shape = (min(stop, self.shape[0]) - start, *self.shape[1:])
        return self._read(math.prod(shape)).reshape(shape)

    def _read(self, count: int) -> Array:
        with _reading(self._label):
            content = self._file.read(count * self._dtype.itemsize)
            return np.frombuffer(content, self._dtype, count)


class MemoryArray:
    """The same interface over an array, a tensor or nested lists."""

    def __init__(self, value: object, label: str) -> None:
        try:
            self._array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        except (ValueError, TypeError) as error:
            raise InputError(f"{label} is not an array: {first_line(error)}.") from error
        self.shape = self._array.shape

    def whole(self) -> Array:
        return self._array

    def rows(self, start: int, stop: int) -> Array:
        return self._array[start:stop]


Column = StoredArray | MemoryArray
# The key of an array that came without a name.
UNNAMED = ""


def is_array_file(path: Path) -> bool:
    return first_bytes(path).startswith(npy.MAGIC_PREFIX) or zipfile.is_zipfile(path)


@contextmanager
def open_columns(path: Path, label: str) -> Iterator[dict[str, Column]]:
    """The arrays in a file, whose content decides its kind."""
    with ExitStack() as stack:
        columns: dict[str, Column] = {}
        with _reading(label):
            file = stack.enter_context(path.open("rb"))
            is_archive = file.read(2) == b"PK"
            file.seek(0)
            if is_archive:
                archive = stack.enter_context(zipfile.ZipFile(file))
                for member in archive.infolist():
                    name = member.filename.removesuffix(".npy")
                    stream = stack.enter_context(archive.open(member))
                    columns[name] = StoredArray(stream, member.file_size, f"{name!r} in {label}")
            else:
                columns[UNNAMED] = StoredArray(file, path.stat().st_size, label)
        yield columns
