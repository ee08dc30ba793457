"""Which files under a path are the samples, and of what kind they are."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from onnx_quant_prep.data import arrays, images, sound, tables, tensor_sets
from onnx_quant_prep.errors import InputError, listing
from onnx_quant_prep.io.files import PathLike, is_folder, reading
from onnx_quant_prep.io.model_folder import LOADER_FILES

_FORMS = (
    "Samples are text, JSON Lines, CSV, TSV, Parquet, .npz or .npy files, or a folder of these, "
    "of images, of recordings or of test_data_set_N folders."
)
_KINDS: dict[str, Callable[[Path], bool]] = {
    "arrays": lambda path: path.suffix.lower() in arrays.SUFFIXES,
    "test data sets": tensor_sets.is_input_tensor,
    "images": lambda path: path.suffix.lower() in images.SUFFIXES,
    "recordings": lambda path: path.suffix.lower() in sound.SUFFIXES,
}
_UNREAD = (".doc", ".docx", ".gz", ".ods", ".pdf", ".pkl", ".pt", ".tar", ".xls", ".xlsx", ".zip")
# Beside samples of text, these describe the data or are a model.
_NO_SAMPLES = ("readme*", "licen[sc]e*", "dataset_info*.json", "*.onnx*", *LOADER_FILES)


@dataclass
class SampleFiles:
    """The files of one kind under a path, and the others that were found there."""

    kind: str
    files: list[Path]
    passed_over: list[str] = field(default_factory=list)


def find_files(data: PathLike, *, takes_text: bool) -> SampleFiles:
    """Of several kinds in a folder, the one with most files counts, and the others are labels."""
    root = Path(data)
    label = os.fspath(data)
    if not is_folder(root):
        return SampleFiles(_kind_of_file(root, label), [root])
    found = list(_walk(root, label, set()))
    visible = [path for path in found if not path.name.startswith(".")]
    by_kind = {kind: list(filter(accepts, visible)) for kind, accepts in _KINDS.items()}
    kind = max(by_kind, key=lambda each: len(by_kind[each]))
    texts = [path for path in visible if _may_be_text(path)]
    named_as_text = [path for path in texts if path.suffix.lower() in tables.SUFFIXES]
    if takes_text and by_kind[kind] and named_as_text:
        raise InputError(
            f"the folder {label} holds both {kind} and text, such as {by_kind[kind][0]} and "
            f"{named_as_text[0]}. Give a folder with one kind of samples."
        )
    files = by_kind[kind]
    if not files and takes_text:
        kind = "text"
        files = texts
    if not files:
        holds = listing(str(path.relative_to(root)) for path in found) or "nothing"
        raise InputError(f"the folder {label} has no samples: it holds {holds}. {_FORMS}")
    others = sorted(set(found) - set(files))
    return SampleFiles(kind, files, [str(path.relative_to(root)) for path in others])


def sample_files(data: object) -> list[Path]:
    """All that may be read as samples, which no result may overwrite."""
    if not isinstance(data, str | os.PathLike):
        return []
    if not is_folder(data):
        return [Path(data)]
    return [
        path
        for path in _walk(Path(data), os.fspath(data), set())
        if path.suffix.lower() in tables.SUFFIXES or any(kind(path) for kind in _KINDS.values())
    ]


def _kind_of_file(path: Path, label: str) -> str:
    kind = next((kind for kind, accepts in _KINDS.items() if accepts(path)), None)
    if kind not in (None, "arrays") or path.suffix.lower() in _UNREAD:
        raise InputError(f"{label} is a {path.suffix} file, not a set of samples. {_FORMS}")
    return "arrays" if kind or arrays.is_array_file(path) else "text"


def _may_be_text(path: Path) -> bool:
    is_other = any(Path(path.name.lower()).match(pattern) for pattern in _NO_SAMPLES)
    return not is_other and path.suffix.lower() not in (".html", *_UNREAD)


def _walk(folder: Path, label: str, seen: set[Path]) -> Iterator[Path]:
    """Every file at any depth. A hidden folder is not entered, but counts as a file."""
    seen.add(folder.resolve())
    with reading(f"the samples {label}"):
        for path in sorted(folder.iterdir()):
            if path.name.startswith(".") or not path.is_dir():
                yield path
            elif path.resolve() not in seen:
                yield from _walk(path, str(path), seen)
