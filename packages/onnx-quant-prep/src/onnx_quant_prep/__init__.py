"""The fastest INT8 ONNX model that meets your accuracy target."""

from onnx_quant_prep.api import analyze, quantize
from onnx_quant_prep.errors import InputError, QuantPrepError, TargetNotMetError, UnknownNodeError
from onnx_quant_prep.findings import CurvePoint, NodeReport
from onnx_quant_prep.ort_arguments import onnxruntime_arguments
from onnx_quant_prep.passes.attention_mask import ExcludeAttentionMaskNodes
from onnx_quant_prep.passes.base import PreprocessorPass
from onnx_quant_prep.passes.by_property import (
    ExcludeModules,
    ExcludeNodes,
    ExcludeOpTypes,
    IncludeModules,
    IncludeNodes,
    IncludeOpTypes,
)
from onnx_quant_prep.passes.fully_connected import IncludeFullyConnectedNodes
from onnx_quant_prep.passes.gelu import ExcludeGeLUNodes
from onnx_quant_prep.passes.layer_norm import ExcludeLayerNormNodes
from onnx_quant_prep.passes.neighbours import ExcludeNodeAfter, ExcludeNodeFollowedBy
from onnx_quant_prep.passes.softmax import ExcludeSoftmaxNodes
from onnx_quant_prep.preprocessor import QuantizationPreprocessor
from onnx_quant_prep.results import Analysis, QuantizationResult

__version__ = "0.0.0"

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
