"""Where results go. A folder gets the model and what its loader needs, and loses nothing."""

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnx_quant_prep.errors import InputError
from onnx_quant_prep.io.earlier_results import require_replaceable
from onnx_quant_prep.io.files import (
    PathLike,
    check_version,
    exists,
    file_digest,
    is_file,
    is_folder,
    read_settings,
    reading,
)
from onnx_quant_prep.io.model_folder import MANIFEST, ModelFiles
from onnx_quant_prep.io.writing import Transaction, check_destinations

_VERSION = 1
_JS_CONFIG = "transformers.js_config"


def data_file(model: PathLike) -> Path:
    """Where Optimum and transformers.js look for the weights of a model past 2 GB."""
    return Path(f"{os.fspath(model)}_data")


class OutputFolder:
    """Its manifest has the digest of each file that was written, and the model that it is for."""

    def __init__(self, root: PathLike, source: ModelFiles) -> None:
        self._root = Path(root)
        self._source = source
        self._manifest = _read_manifest(self._root / MANIFEST)
        self._companions = source.companions()
        # A part that is there already may be the quantized result of an earlier run.
        self.float_parts = [part for part in source.other_parts() if not exists(self.place(part))]

    def place(self, original: Path) -> Path:
        return self._root / original.relative_to(self._source.folder)

    def check(self, others: Iterable[PathLike | None], inputs: list[Path]) -> None:
        models = [self.place(path) for path in (*self._source.models, *self.float_parts)]
        copies = [self.place(path) for path in self._companions]
        check_destinations([*models, *copies, self._root / MANIFEST, *others], inputs)
        for path in models:
            self._require_replaceable(path)
        for original in self._companions:
            if not self._holds(self.place(original), self._content(original, ())):
                self._require_replaceable(self.place(original))

    def complete(self, files: Transaction) -> None:
        """Add the companions and the manifest to the models that `files` holds."""
        owners: dict[Path, Path] = {}
        for original in (*self._source.models, *self.float_parts):
            model = self.place(original)
            owners |= {path: model for path in (model, data_file(model)) if path in files.pending}
        for original in self._companions:
            path = self.place(original)
            content = self._content(original, owners)
            if not self._holds(path, content):
                files.write(path, content, like=original)
                owners[path] = self.place(Path(self._source.path))
        entries = dict(self._manifest)
        for path, model in owners.items():
            self._require_replaceable(path)
            digest = file_digest(files.pending[path])
            entries[self._name(path)] = {"sha256": digest, "model": self._name(model)}

        current = {*owners, *map(self.place, self._companions)}
        for name, entry in self._manifest.items():
            path = self._root / name
            if path not in current and self._root / entry["model"] in owners:
                del entries[name]
                if self._is_ours(path):
                    files.obsolete.append(path)
        manifest = {"version": _VERSION, "files": entries}
        files.write(self._root / MANIFEST, json.dumps(manifest, indent=1, sort_keys=True).encode())

    def _name(self, path: Path) -> str:
        return path.relative_to(self._root).as_posix()

    def _is_ours(self, path: Path) -> bool:
        entry = self._manifest.get(self._name(path))
        return entry is not None and is_file(path) and file_digest(path) == entry["sha256"]

    def _require_replaceable(self, path: Path) -> None:
        if not os.path.lexists(path):
            return
        remedy = "Move it away, or choose another folder."
        if not self._is_ours(path):
            raise InputError(
                f"{path} would be overwritten, and onnx-quant-prep did not write it as it is now. "
                f"{remedy}"
            )
        model = self._manifest[self._name(path)]["model"]
        if exists(self._root / model) and not exists(self._source.folder / model):
            raise InputError(f"{path} would be overwritten, and {model} there needs it. {remedy}")

    def _holds(self, path: Path, content: bytes) -> bool:
        return is_file(path) and file_digest(path) == hashlib.sha256(content).hexdigest()

    def _content(self, original: Path, written: Iterable[Path]) -> bytes:
        in_js_layout = Path(self._source.path).parent == self._source.folder / "onnx"
        if in_js_layout and original == self._source.folder / "config.json":
            settings = read_settings(original)
            settings[_JS_CONFIG] = self._js_config(settings.get(_JS_CONFIG), set(written))
            return json.dumps(settings, indent=2).encode() + b"\n"
        with reading(str(original)):
            return original.read_bytes()

    def _js_config(self, given: Any, written: set[Path]) -> dict[str, Any]:
        """transformers.js picks a file by its `dtype`, which is "q8" in a browser by default."""
        config = dict(given) if isinstance(given, dict) else {}
        config.pop("device_config", None)
        config["dtype"] = "fp16" if Path(self._source.path).stem.endswith("_fp16") else "fp32"
        models = map(self.place, (*self._source.models, *self._source.other_parts()))
        config["use_external_data_format"] = {
            model.name: 1
            for model in sorted(models)
            if data_file(model) in written or (model not in written and exists(data_file(model)))
        }
        return config


@dataclass
class Destinations:
    """Where a model's results may go. The `inputs` are never overwritten."""

    source: ModelFiles | None = None
    inputs: list[Path] = field(default_factory=list)

    def folder(self, output: PathLike | None) -> OutputFolder | None:
        """None if the output is a single file, or if there is none."""
        if output is None or self.source is None:
            return None
        typed = os.fspath(output)
        if typed.lower().endswith(".onnx"):
            if self.source.encoder is not None:
                raise InputError(f"an encoder and a decoder go into a folder, not into {typed}.")
            return None
        means_folder = typed.endswith(("/", os.sep)) or is_folder(typed)
        if means_folder or self.source.named_by_folder:
            return OutputFolder(output, self.source)
        return None

    def check(self, output: PathLike | None, others: list[PathLike | None]) -> None:
        """`others` are the paths for a recipe and a report."""
        if (folder := self.folder(output)) is None:
            check_destinations([output, *others], self.inputs)
            require_replaceable(output)
        else:
            folder.check(others, self.inputs)
        for path in others:
            require_replaceable(path)


def _read_manifest(path: Path) -> dict[str, dict[str, str]]:
    if not exists(path):
        return {}
    manifest = read_settings(path)
    check_version(manifest.get("version"), _VERSION, path)
    entries = manifest.get("files")
    if not isinstance(entries, dict) or not all(map(_is_entry, entries, entries.values())):
        raise InputError(f"{path} is damaged. Delete the folder, or choose another.")
    return entries


def _is_entry(name: str, entry: object) -> bool:
    is_inside = not Path(name).anchor and ".." not in Path(name).parts
    has_fields = isinstance(entry, dict) and all(
        isinstance(entry.get(key), str) for key in ("sha256", "model")
    )
    return is_inside and has_fields
