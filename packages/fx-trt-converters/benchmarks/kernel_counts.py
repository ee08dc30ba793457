"""The kernels and the activation memory of our engines, beside those of the opset 23 ONNX route.

Both routes have the same model, float32 inputs and outputs, the same profile and the same builder.
In FP16 the ONNX route exports `model.half()`, and ours has `precision="fp16"`.
"""

from __future__ import annotations

import copy
import logging
import warnings
from collections.abc import Callable, Sequence
from unittest import mock

import torch
import transformers as hf
from speed import Case

import fx_trt_converters as fx_trt
from fx_trt_converters.compat import library
from fx_trt_converters.compat.library import trt
from fx_trt_converters.converters import attention
from fx_trt_converters.lowering.building import Target, build
from fx_trt_converters.lowering.kernels import Kernels, read_kernels

LAYERS = 2
"""Of each transformer. Further layers repeat the kernels and reuse the memory."""


class InType(torch.nn.Module):
    """The model's first output, computed in `dtype` between float32 ends."""

    def __init__(self, model: torch.nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).to(dtype)
        self.dtype = dtype

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        cast = (x.to(self.dtype) if x.is_floating_point() else x for x in inputs)
        return self.model(*cast)[0].float()


def text(model: torch.nn.Module) -> Case:
    ids = torch.randint(1000, (2, 32))
    mask = torch.ones(2, 32, dtype=torch.int64)
    mask[0, 25:] = 0
    return Case(model, (ids, mask), {0: 16, 1: 512})


def image(model: torch.nn.Module) -> Case:
    return Case(model, (torch.randn(2, 3, 224, 224),), {0: 16})


def llama() -> Case:
    """At a batch of 1, since NVIDIA's parser refuses the exported rotary embedding for more."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 1000}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = hf.LlamaConfig(num_hidden_layers=LAYERS, use_cache=False, **sizes, **heads)
    case = text(hf.LlamaForCausalLM(config))
    return Case(case.model, tuple(x[:1].clone() for x in case.inputs), {1: 512})


MODELS: dict[str, Callable[[], Case]] = {
    "BERT": lambda: text(hf.BertModel(hf.BertConfig(num_hidden_layers=LAYERS, vocab_size=1000))),
    "ViT": lambda: image(hf.ViTModel(hf.ViTConfig(num_hidden_layers=LAYERS))),
    "Llama": llama,
    "ResNet-50": lambda: image(hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))),
}


def ours(case: Case, precision: str) -> Kernels:
    model = InType(case.model, torch.float32).eval()
    arguments = model, case.inputs, case.dynamic_shapes
    assembly = fx_trt.convert(*arguments, precision=precision, verify=False)._assembly
    build(assembly, Target(list_kernels=True))
    return assembly.kernels


def unguarded(case: Case, precision: str) -> Kernels:
    """Our network without its guard, so that a fully masked query gives NaN as through ONNX."""
    with mock.patch.object(attention, "zero_hidden_rows", lambda result, _: result):
        return ours(case, precision)


def through_onnx(case: Case, precision: str) -> Kernels:
    model = InType(case.model, torch.float16 if precision == "fp16" else torch.float32).eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        exported = torch.onnx.export(
            model, case.inputs, opset_version=23, dynamic_shapes=case.dynamic_shapes, verbose=False
        )
    builder = trt.Builder(library.logger())
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, library.logger())
    if not parser.parse(exported.model_proto.SerializeToString()):
        raise RuntimeError(f"OnnxParser failed: {parser.get_error(0)}")
    # As parsed, a float32 attention does not build, since no single kernel computes it.
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.type == trt.LayerType.ATTENTION_INPUT:
            layer.__class__ = trt.IAttentionInputLayer
            layer.attention.decomposable = True

    config = builder.create_builder_config()
    profile = builder.create_optimization_profile()
    for index, example in enumerate(case.inputs):
        low = [1 if axis in case.limits else n for axis, n in enumerate(example.shape)]
        high = [case.limits.get(axis, n) for axis, n in enumerate(example.shape)]
        profile.set_shape(network.get_input(index).name, low, example.shape, high)
    config.add_optimization_profile(profile)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    with library.recorded_log() as log:
        if builder.build_serialized_network(network, config) is None:
            raise RuntimeError(f"The build failed: {library.take_errors()}")
    return read_kernels(log, [])


def main(only: Sequence[str] = ()) -> None:
    others = "Unguarded | Through ONNX"
    print(f"| Model | Precision | Kernels | {others} | Activation bytes | {others} |")
    print("|---" * 8 + "|")
    for name in [name for name in MODELS if name in only or not only]:
        torch.manual_seed(0)
        case = MODELS[name]()
        for precision in ("fp32", "fp16"):
            found = [route(case, precision) for route in (ours, unguarded, through_onnx)]
            cells = [len(kernels.names) for kernels in found]
            cells += [kernels.activation_bytes for kernels in found]
            print(f"| {name} | {precision} | {' | '.join(f'{n:,}' for n in cells)} |", flush=True)
