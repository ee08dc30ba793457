"""`analyze` and `quantize`."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from onnx_quant_prep.data.folders import sample_files
from onnx_quant_prep.data.sources import Data
from onnx_quant_prep.encoder_decoder.pair import PairJob
from onnx_quant_prep.errors import InputError
from onnx_quant_prep.io.files import PathLike
from onnx_quant_prep.io.model_folder import find_model
from onnx_quant_prep.io.output_folder import Destinations
from onnx_quant_prep.job import Job, Settings
from onnx_quant_prep.measure.classes import ClassAxis, ClassRange
from onnx_quant_prep.measure.metric import Metric
from onnx_quant_prep.model.loading import ModelSource, load
from onnx_quant_prep.options import Names, Options
from onnx_quant_prep.recipe import read_recipe
from onnx_quant_prep.results import (
    Analysis,
    QuantizationResult,
    refuse_recipe_for_pair,
    write_results,
)
from onnx_quant_prep.rewrite.scheme import Format
from onnx_quant_prep.search.ordering import Objective
from onnx_quant_prep.select.preprocessor import QuantizationPreprocessor


def quantize(
    model: ModelSource,
    data: Data | None = None,
    output: PathLike | None = None,
    *,
    min_sqnr: float | None = None,
    min_agreement: float | None = None,
    max_kl: float | None = None,
    min_cosine: float | None = None,
    metric: Metric | None = None,
    max_drop: float | None = None,
    outputs: Names | None = None,
    class_axis: ClassAxis | None = None,
    class_range: ClassRange | None = None,
    state: Mapping[str, str] | None = None,
    longest_stream: int | None = None,
    column: Names | None = None,
    tokenizer: PathLike | None = None,
    preprocessor_config: PathLike | None = None,
    batch_size: int | None = None,
    format: Format | None = None,
    optimize: Objective | None = None,
    batch_independent: bool | None = None,
    skip_padding: bool = False,
    time_budget: float | None = None,
    preprocessor: QuantizationPreprocessor | None = None,
    config: PathLike | None = None,
    exclude: Names | None = None,
    exclude_module: Names | None = None,
    exclude_op: Names | None = None,
    include: Names | None = None,
    recipe: PathLike | None = None,
    save_recipe: PathLike | None = None,
    report: PathLike | None = None,
    threads: int = 1,
    assume_vnni: bool = False,
    progress: bool | None = None,
) -> QuantizationResult:
    """Find the fastest quantized model that meets the target, and write it to `output` if given.

    The target is every limit that you give. Each compares the quantized model's outputs with the
    float model's, and must hold with a margin on samples that were held out from the search.
    With no limit, it is an SQNR of 30 dB.

    Args:
        model: An ONNX file, a Hugging Face or Optimum folder with one or with an encoder and a
            decoder, bytes or a `ModelProto`. It is never changed.
        data: A hundred or more real inputs. Give the path of a text, JSON Lines, CSV, TSV,
            Parquet, `.npz` or `.npy` file, or of a folder of these, of images, of recordings or
            of `test_data_set_N` folders. Or give an iterable of strings or of records, a dict of
            arrays, an iterable of such dicts or a `CalibrationDataReader`.
        output: The file to write. A folder gets the model under its own name, with what its
            loader needs.
        min_sqnr: The least signal-to-quantization-noise ratio of each output, in dB.
        min_agreement: The least share of top-1 predictions that stay the same, such as 0.95.
        max_kl: The largest mean KL divergence of the predicted distributions, in nats.
        min_cosine: The least mean cosine of the output vectors, such as 0.995.
        metric: Your own measure, such as an accuracy or a loss. It is called as
            `metric(outputs, labels)` with dicts of arrays, where `labels` has the entries of
            `data` that are not inputs of the model. If it has a parameter named `batches`, that
            gets a list of `MetricBatch`.
        max_drop: How far `metric` may move from its value for the float model, up or down.
        outputs: The names of the outputs that count. By default all do, but for the state.
        class_axis: The axis that holds the classes, where the graph does not show it. A dict
            gives it by output name, with None for an output that has no classes.
        class_range: The start and stop of the classes along that axis, such as `(4, 84)` for a
            detector's rows. A dict gives it by output name.
        state: Which output is fed back to which input at the next step. A language model's
            `present.*` and `past_key_values.*` pair by themselves, unless this is `{}`.
        longest_stream: The most steps between two resets of the `state` that you named. By
            default it is never reset, and the target must hold in a stream without an end.
        column: The column of a table that holds the text, or two columns for a pair.
        tokenizer: The `tokenizer.json` for text, if it is not beside the model.
        preprocessor_config: The `preprocessor_config.json` for images or sound, if it is not
            beside the model.
        batch_size: The rows in a batch, as in deployment. It is 8 by default, the size of your
            own batches, or 1 for a model that generates or has state.
        format: "integer" for standard operators on ONNX Runtime's CPU kernels (the default),
            "ort" to allow ONNX Runtime's own operators too, or "qdq" for TensorRT.
        optimize: "speed" (the default), or "size" for the smallest model that meets the target.
        batch_independent: False lets the rows of a batch share a grid. That can be faster, but one
            extreme row then spoils the others.
        skip_padding: Allow zeros at the padded positions of outputs with a token axis.
        time_budget: After this many seconds, return the best result that is confirmed so far.
        preprocessor: Limits which nodes may be quantized.
        config: A TOML or JSON file of passes that do the same.
        exclude: The names of nodes to leave in float, with `*` and `?` as wildcards.
        exclude_module: PyTorch modules to leave in float.
        exclude_op: Operator types to leave in float.
        include: The names of the only nodes that may be quantized.
        recipe: A saved decision to repeat without a search. `data` is then optional.
        save_recipe: Where to write the decision.
        report: Where to write the HTML report.
        threads: The thread count to optimize and measure the speed for.
        assume_vnni: Use all 8 bits of the weights. Results are then wrong on x86 without VNNI.
        progress: Whether to show progress on standard error. By default, only on a terminal.

    Raises:
        InputError: The model, the samples, an option or a path to write cannot be used.
        TargetNotMetError: No quantized model meets the target. Nothing is written.

    Examples:
        >>> import numpy as np, onnx
        >>> from onnx_quant_prep import quantize
        >>> w, x = np.random.default_rng(0).standard_normal((2, 256, 256), np.float32)
        >>> model = onnx.parser.parse_model('''<ir_version: 10, opset_import: ["": 18]>
        ...     dense (float[n, 256] x) => (float[n, 256] y) { [layer] y = MatMul(x, w) }''')
        >>> model.graph.initializer.extend([onnx.numpy_helper.from_array(w, "w")])
        >>> result = quantize(model, {"x": x}, "int8.onnx", min_cosine=0.999)
        >>> list(result.quantized_nodes), result.cosine["y"] > 0.999
        (['layer'], True)
    """
    options = Options.among(locals())
    may_share_grids = batch_independent is False
    stored = None if recipe is None else read_recipe(Path(recipe), may_share_grids=may_share_grids)
    settings = options.settings(stored)
    if data is None and stored is None:
        raise InputError("quantizing needs samples, or a recipe to repeat.")
    if data is None and options.target().is_set:
        raise InputError("checking a target needs samples. Give them, or leave the target out.")

    inputs = sample_files(data) + ([] if recipe is None else [Path(recipe)])
    job = _job(model, options, settings, inputs, output, [save_recipe, report])
    if isinstance(job, PairJob) and (recipe is not None or save_recipe is not None):
        raise refuse_recipe_for_pair()
    if stored is not None and isinstance(job, Job):
        result = job.replay(stored, data)
    else:
        assert data is not None
        result = job.search(data, trace_curve=report is not None)
    write_results(result, output, save_recipe, report)
    return result


def analyze(
    model: ModelSource,
    data: Data,
    *,
    min_sqnr: float | None = None,
    min_agreement: float | None = None,
    max_kl: float | None = None,
    min_cosine: float | None = None,
    metric: Metric | None = None,
    max_drop: float | None = None,
    outputs: Names | None = None,
    class_axis: ClassAxis | None = None,
    class_range: ClassRange | None = None,
    state: Mapping[str, str] | None = None,
    longest_stream: int | None = None,
    column: Names | None = None,
    tokenizer: PathLike | None = None,
    preprocessor_config: PathLike | None = None,
    batch_size: int | None = None,
    format: Format = "integer",
    optimize: Objective = "speed",
    batch_independent: bool = True,
    skip_padding: bool = False,
    time_budget: float | None = None,
    preprocessor: QuantizationPreprocessor | None = None,
    config: PathLike | None = None,
    exclude: Names | None = None,
    exclude_module: Names | None = None,
    exclude_op: Names | None = None,
    include: Names | None = None,
    report: PathLike | None = None,
    threads: int = 1,
    assume_vnni: bool = False,
    progress: bool | None = None,
) -> Analysis:
    """Rank the nodes, trace accuracy against speed, and show what `quantize` would choose.

    The arguments are those of `quantize`. No model is written, and a target out of reach is not
    an error: the result's `target_met` is then False, and a note gives the cause.
    """
    options = Options.among(locals())
    job = _job(model, options, options.settings(), sample_files(data), None, [report])
    analysis = job.analyze(data)
    if report is not None:
        analysis.save_report(report)
    return analysis


def _job(
    model: ModelSource,
    options: Options,
    settings: Settings,
    inputs: list[Path],
    output: PathLike | None,
    other_results: list[PathLike | None],
) -> Job | PairJob:
    preprocessor = options.passes()
    source = find_model(model) if isinstance(model, str | os.PathLike) else None
    loaded = load(model if source is None else source.path)
    encoder = None if source is None or source.encoder is None else load(source.encoder)
    inputs = [*inputs, *loaded.files, *(encoder.files if encoder else ())]
    if source is not None:
        settings.preprocessing = replace(settings.preprocessing, model_folder=source.folder)
        inputs += [*source.companions(), *source.other_parts()]
    for named in options.config, options.tokenizer, options.preprocessor_config:
        if isinstance(named, str | os.PathLike):
            inputs.append(Path(named))
    destinations = Destinations(source, [path.resolve() for path in inputs])
    destinations.check(output, other_results)
    if encoder is not None:
        return PairJob(encoder, loaded, settings, preprocessor, destinations)
    return Job(loaded, settings, preprocessor, destinations)
