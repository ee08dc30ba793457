"""TensorRT's own parser takes onnx-quant-prep's QDQ form."""

import pytest
import torch

from fx_trt_converters import reference
from onnx_quant_prep import quantize
from tools.demo import detector, int8


@pytest.mark.tensorrt
def test_a_qdq_model_builds_and_computes_what_onnx_runtime_does(tmp_path, digits, sqnr):
    import tensorrt_rtx as trt

    train, test = digits
    torch.manual_seed(0)
    model = detector.Detector().eval()
    model = torch.nn.Sequential(model.features, model.head).eval()
    images = torch.from_numpy(test.images[:64])
    exported = detector.export(model, images, tmp_path / "model.onnx")
    quantize(exported, {"image": train.images[:256]}, tmp_path / "qdq.onnx", format="qdq")

    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    assert parser.parse((tmp_path / "qdq.onnx").read_bytes()), parser.get_error(0)
    kinds = [network.get_layer(index).type for index in range(network.num_layers)]
    assert trt.LayerType.QUANTIZE in kinds

    # Far closer to ONNX Runtime's run of the same file than that is to the float model.
    computed = reference.evaluate(network, {"image": images})["score"]
    expected = int8.predict(tmp_path / "qdq.onnx", images.numpy())
    to_float = sqnr(int8.predict(exported, images.numpy()), expected)
    assert to_float >= 30
    assert sqnr(expected, computed) >= to_float + 10

    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    profile.set_shape("image", (1, 8, 8), (8, 8, 8), (64, 8, 8))
    config.add_optimization_profile(profile)
    engine = builder.build_serialized_network(network, config)
    assert engine is not None
    assert engine.nbytes > sum(weight.numel() for weight in model.parameters())
