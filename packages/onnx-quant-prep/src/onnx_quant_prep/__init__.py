"""The fastest INT8 ONNX model that meets your accuracy target."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnx_quant_prep.api import analyze, quantize
    from onnx_quant_prep.errors import (
        InputError,
        QuantPrepError,
        TargetNotMetError,
        UnknownNodeError,
    )
    from onnx_quant_prep.measure.metric import MetricBatch
    from onnx_quant_prep.results import Analysis, QuantizationResult
    from onnx_quant_prep.search.records import CurvePoint, NodeReport
    from onnx_quant_prep.select.ort_arguments import onnxruntime_arguments
    from onnx_quant_prep.select.passes.attention_mask import ExcludeAttentionMaskNodes
    from onnx_quant_prep.select.passes.base import PreprocessorPass
    from onnx_quant_prep.select.passes.by_property import (
        ExcludeModules,
        ExcludeNodes,
        ExcludeOpTypes,
        IncludeModules,
        IncludeNodes,
        IncludeOpTypes,
    )
    from onnx_quant_prep.select.passes.fully_connected import IncludeFullyConnectedNodes
    from onnx_quant_prep.select.passes.gelu import ExcludeGeLUNodes
    from onnx_quant_prep.select.passes.layer_norm import ExcludeLayerNormNodes
    from onnx_quant_prep.select.passes.neighbours import ExcludeNodeAfter, ExcludeNodeFollowedBy
    from onnx_quant_prep.select.passes.softmax import ExcludeSoftmaxNodes
    from onnx_quant_prep.select.preprocessor import QuantizationPreprocessor

__version__ = "0.2.0"

__all__ = [
    "Analysis",
    "CurvePoint",
    "ExcludeAttentionMaskNodes",
    "ExcludeGeLUNodes",
    "ExcludeLayerNormNodes",
    "ExcludeModules",
    "ExcludeNodeAfter",
    "ExcludeNodeFollowedBy",
    "ExcludeNodes",
    "ExcludeOpTypes",
    "ExcludeSoftmaxNodes",
    "IncludeFullyConnectedNodes",
    "IncludeModules",
    "IncludeNodes",
    "IncludeOpTypes",
    "InputError",
    "MetricBatch",
    "NodeReport",
    "PreprocessorPass",
    "QuantPrepError",
    "QuantizationPreprocessor",
    "QuantizationResult",
    "TargetNotMetError",
    "UnknownNodeError",
    "analyze",
    "onnxruntime_arguments",
    "quantize",
]

# ONNX Runtime is imported on first use, so that the command can answer Ctrl-C from its start.
_MODULES = (
    *("errors", "api", "results", "measure.metric", "search.records"),
    *("select.passes", "select.passes.base", "select.preprocessor", "select.ort_arguments"),
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module in _MODULES if name in __all__ else ():
            if name in (names := vars(import_module(f"{__name__}.{module}"))):
                return names[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
