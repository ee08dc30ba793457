"""What `analyze` and `quantize` return."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from onnx import ModelProto

from onnx_quant_prep.errors import InputError, listing
from onnx_quant_prep.io.earlier_results import (
    BLANK_SEAL,
    is_sealed_data,
    require_replaceable,
    sealed,
)
from onnx_quant_prep.io.files import PathLike, file_digest
from onnx_quant_prep.io.output_folder import Destinations, data_file
from onnx_quant_prep.io.writing import Transaction, check_destinations, transaction
from onnx_quant_prep.model.loading import load
from onnx_quant_prep.model.model import Model
from onnx_quant_prep.model.preparing import lift_weights
from onnx_quant_prep.model.saving import Pieces, file_pieces
from onnx_quant_prep.recipe import Recipe
from onnx_quant_prep.report.findings import Findings
from onnx_quant_prep.report.page import render_page
from onnx_quant_prep.report.text import render_summary


@dataclass(kw_only=True, repr=False)
class Analysis(Findings):
    """The ranking, the curve and the choice that `quantize` makes. Print it for a summary.

    Accuracy is that of the chosen model on the held-out samples. A figure that was not measured
    is None or empty.

    Attributes:
        model_name: The name of the model's file or folder.
        format: The format of the chosen model: "integer", "ort" or "qdq".
        sqnr: The SQNR of each output in dB. 150 means that the output is exact.
        agreement: The share of top-1 predictions, labels or detections that are the float
            model's, for each output that has them.
        kl: The mean KL divergence from the float model in nats, for each output, with `max_kl`.
        cosine: The mean cosine with the float model's vectors, for each output that suits it.
        equal_texts: For an encoder and a decoder, the share of generated texts that are the
            float pair's from start to end.
        metric_drop: How far your metric fell.
        held_out_rows: How many samples these figures come from.
        target: What was asked for. Print it for its limits.
        float_seconds: The time of one run of the float model on this CPU.
        quantized_seconds: The time of one run of the chosen model.
        timed_per: What one run takes: a "batch", a language model's "token" or a stream's "step".
        threads: The thread count that the times are for.
        original_bytes: The size of the float model on disk.
        quantized_bytes: The size of the chosen model on disk, without the seal of a single file.
        rewrites: The exact rewrites that were made before quantizing.
        rewrite_speedup: How much faster those alone make the float model.
        nodes: A report on each node with weights, the worst to quantize first.
        curve: Accuracy against speed, for whole models.
        notes: What else you should know about this result.
    """

    _destinations: Destinations = field(default_factory=Destinations)

    def __str__(self) -> str:
        return render_summary(self)

    def __repr__(self) -> str:
        counts = f"{len(self.quantized_nodes)} nodes quantized, {len(self.float_nodes)} in float"
        return f"<{type(self).__name__} of {self.model_name}: {counts}>"

    def to_dict(self) -> dict[str, Any]:
        """The attributes and properties by name, ready for `json.dumps`."""
        names = [each.name for each in fields(Findings) if each.name != "target"]
        names += [name for name, value in vars(Findings).items() if isinstance(value, property)]
        return {name: getattr(self, name) for name in names} | {
            "nodes": [asdict(node) for node in self.nodes],
            "curve": [asdict(point) for point in self.curve],
        }

    def save_report(self, path: PathLike) -> None:
        """Write the report as one HTML file that works offline."""
        self._destinations.check(None, [path])
        with transaction() as files:
            files.write(path, _report(self))


@dataclass(kw_only=True, repr=False)
class QuantizationResult(Analysis):
    """An `Analysis`, with the quantized model and its recipe. `quantize` returns it."""

    _model: Model
    _recipe: Recipe
    _encoder: Model | None = None

    @property
    def model(self) -> ModelProto:
        """A new copy of the quantized model. Of an encoder and a decoder, it is the decoder."""
        return self._model.to_proto()

    def save(self, path: PathLike) -> None:
        """Write the model to a file, or to a folder with what its loader needs.

        Past 2 GB, its weights go beside it, in a file whose name ends in `_data`.
        """
        write_results(self, path, None, None)

    def save_recipe(self, path: PathLike) -> None:
        """Write the decision as JSON, for `quantize(..., recipe=path)` to repeat."""
        write_results(self, None, path, None)


def refuse_recipe_for_pair() -> InputError:
    return InputError(
        "a recipe is for one model, not for an encoder and a decoder. Leave the recipe out."
    )


def write_results(
    result: QuantizationResult,
    output: PathLike | None,
    recipe: PathLike | None,
    report: PathLike | None,
) -> None:
    """Write all that is named, or nothing."""
    if recipe is not None and result._encoder is not None:
        raise refuse_recipe_for_pair()
    places = result._destinations
    places.check(output, [recipe, report])
    source = places.source
    folder = places.folder(output)
    with transaction() as files:
        if source is not None and folder is not None:
            models = [*filter(None, [result._encoder]), result._model]
            for original, model in zip(source.models, models, strict=True):
                _write_model(files, model, folder.place(original), original)
            for original in folder.float_parts:
                model = lift_weights(load(original).model)
                _write_model(files, model, folder.place(original), original)
            folder.complete(files)
        elif output is not None:
            if result._model.needs_data_file:
                require_replaceable(data_file(output), is_sealed_data)
            like = None if source is None else Path(source.path)
            _write_model(files, result._model, Path(output), like, seal=True)
        check_destinations([*files.pending, recipe, report], places.inputs)
        if recipe is not None:
            files.write(recipe, result._recipe.to_bytes())
        if report is not None:
            files.write(report, _report(result))
    if folder is not None and folder.float_parts:
        names = listing(path.name for path in folder.float_parts)
        result.notes.append(f"The folder's other parts were written in float: {names}.")


def _report(analysis: Analysis) -> bytes:
    return b"".join(sealed([f"{render_page(analysis)}<!-- {BLANK_SEAL} -->\n".encode()]))


def _write_model(
    files: Transaction, model: Model, path: Path, original: Path | None, *, seal: bool = False
) -> None:
    # Protobuf merges messages that follow one another, so the seal can end the file.
    ending = ModelProto()
    pieces: Pieces
    if model.needs_data_file:
        with files.open(data_file(path), like=original) as weights:
            pieces = [model.to_external_proto(data_file(path).name, weights).SerializeToString()]
        if seal:
            digest = file_digest(files.pending[data_file(path)])
            ending.metadata_props.add(key="onnx-quant-prep data", value=digest)
    else:
        pieces = file_pieces(model.proto, model.weights)
    if seal:
        ending.metadata_props.add(key="onnx-quant-prep seal", value=BLANK_SEAL)
        pieces = sealed([*pieces, ending.SerializeToString()])
    with files.open(path, like=original) as file:
        file.writelines(pieces)
