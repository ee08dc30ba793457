"""Model folders as Hugging Face and Optimum lay them out: the models, and what loaders open."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from onnx_quant_prep.errors import InputError, listing
from onnx_quant_prep.io.files import (
    PathLike,
    exists,
    is_file,
    is_folder,
    read_document,
    read_settings,
    reading,
    refuse_pointer,
)

# The list of what this package wrote into a folder.
MANIFEST = ".onnx-quant-prep.json"
ENCODER = "encoder_model.onnx"
MERGED_DECODER = "decoder_model_merged.onnx"
_UNMERGED_DECODERS = ("decoder_model.onnx", "decoder_with_past_model.onnx")
_EXPORT = "Export it to ONNX first, as `optimum-cli export onnx` or `torch.onnx.export` does."
_CHECKPOINTS = (".ckpt", ".gguf", ".h5", ".keras", ".ort", ".pt", ".pth", ".safetensors", ".tflite")
# What transformers, transformers.js, sentence-transformers and ONNX Runtime GenAI open.
LOADER_FILES = (
    *("config.json", "generation_config.json", "genai_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "bpe.codes", "normalizer.json"),
    *("spiece.model", "spm.model", "sentencepiece.model", "sentencepiece.bpe.model"),
    *("tokenizer.model", "source.spm", "target.spm", "target_vocab.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    "voices/*.bin",
)
_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class ModelFiles:
    """An ONNX file as the user named it, and the folder where its configs would be.

    For a whole encoder-decoder model, `path` is the decoder.
    """

    path: str
    folder: Path
    named_by_folder: bool = False
    encoder: Path | None = None

    @property
    def name(self) -> str:
        return self.folder.resolve().name if self.named_by_folder else Path(self.path).name

    @property
    def models(self) -> list[Path]:
        return [*filter(None, [self.encoder]), Path(self.path)]

    def other_parts(self) -> list[Path]:
        """The rest of an encoder-decoder model of which the user named one file."""
        path = Path(self.path)
        decoders = [MERGED_DECODER]
        if path.name in _UNMERGED_DECODERS or not is_file(path.with_name(MERGED_DECODER)):
            decoders = list(_UNMERGED_DECODERS)
        parts = [path.with_name(name) for name in (ENCODER, *decoders)]
        if path not in parts or not self._has_configs():
            return []
        return [part for part in parts if part not in self.models and is_file(part)]

    def companions(self) -> list[Path]:
        """The files that a loader opens beside the models."""
        found = [Path(f"{model}.json") for model in self.models]  # A Piper voice's settings.
        if self._has_configs():
            for pattern in LOADER_FILES:
                found += self.folder.glob(pattern) if "*" in pattern else [self.folder / pattern]
            found += [*self._module_files(), *self._code_files()]
        return sorted({path for path in found if os.path.lexists(path)})

    def _has_configs(self) -> bool:
        """A config.json beside a bare file may be that of any program."""
        if self.named_by_folder:
            return True
        try:
            settings = read_settings(self.folder / "config.json", optional=True)
        except InputError:
            return False
        return not settings.keys().isdisjoint(("model_type", "architectures", "architecture"))

    def _module_files(self) -> Iterator[Path]:
        """sentence-transformers lists the layers after the model, such as its pooling."""
        path = self.folder / "modules.json"
        modules = read_document(path) if exists(path) else []
        for module in modules if isinstance(modules, list) else ():
            name = str(module.get("path", "")) if isinstance(module, dict) else ""
            if name == Path(name).name and name not in ("", ".."):
                yield from (self.folder / name / file for file in _MODULE_FILES)

    def _code_files(self) -> Iterator[Path]:
        """The Python files of a config or tokenizer that transformers does not ship."""
        for name in "config.json", "tokenizer_config.json", "preprocessor_config.json":
            path = self.folder / name
            classes = read_settings(path).get("auto_map") if exists(path) else None
            for kind, entry in classes.items() if isinstance(classes, dict) else ():
                for reference in entry if isinstance(entry, list) else [entry]:
                    module = str(reference).partition(".")[0]
                    if module.isidentifier() and not kind.startswith("AutoModel"):
                        yield self.folder / f"{module}.py"


def find_model(source: PathLike) -> ModelFiles:
    typed = os.fspath(source)
    path = Path(source)
    if is_folder(typed):
        found = _in_folder(path, typed)
    elif path.suffix.lower() in _CHECKPOINTS:
        raise InputError(f"{typed} is a {path.suffix} file, not an ONNX model. {_EXPORT}")
    else:
        in_subfolder = path.parent.name == "onnx" and is_file(path.parent / "../config.json")
        found = ModelFiles(typed, path.parent.parent if in_subfolder else path.parent)
    for model in found.models:
        refuse_pointer(model, "an ONNX model")
        for suffix in "_data", ".data":
            refuse_pointer(Path(f"{model}{suffix}"), "the model's weights")
    return found


def _in_folder(folder: Path, label: str) -> ModelFiles:
    every = [path for path in _files(folder) if path.suffix.lower() == ".onnx"]
    if not every:
        raise InputError(f"the folder {label} has no .onnx file. {_EXPORT}")
    # A repository on the Hub keeps variants, such as model_fp16.onnx, beside model.onnx.
    models = [path for path in every if not _is_variant(path, every)]
    if len(models) == 1:
        return ModelFiles(str(models[0]), folder, named_by_folder=True)
    encoders = [path for path in models if path.name == ENCODER]
    remedy = f"Name one, such as {models[0]}."
    if len(encoders) == 1:
        if (decoder := encoders[0].with_name(MERGED_DECODER)) in models:
            return ModelFiles(str(decoder), folder, named_by_folder=True, encoder=encoders[0])
        remedy += (
            f" To quantize them together, the folder needs a {MERGED_DECODER}, which "
            "`optimum-cli export onnx` writes for a task that ends in -with-past."
        )
    names = listing([str(path.relative_to(folder)) for path in models])
    raise InputError(f"the folder {label} has {len(models)} models: {names}. {remedy}")


def _is_variant(path: Path, models: list[Path]) -> bool:
    plain = ("model.onnx", ENCODER, MERGED_DECODER, *_UNMERGED_DECODERS)
    return path.name not in plain and any(
        path.with_name(name) in models and path.name.startswith(f"{Path(name).stem}_")
        for name in plain
    )


def _files(folder: Path, depth: int = 1) -> Iterator[Path]:
    """Those in the folder and its direct subfolders, but for hidden ones and earlier results."""
    with reading(f"the folder {folder}"):
        for path in sorted(folder.iterdir()):
            if path.name.startswith("."):
                continue
            if not path.is_dir():
                yield path
            elif depth and not exists(path / MANIFEST):
                yield from _files(path, depth - 1)
