"""Bringing a loaded model into the one shape that the later stages work on."""

import onnx_ir as ir
from onnx import version_converter

from onnx_quant_prep.errors import InputError, first_line
from onnx_quant_prep.model.constants import stored
from onnx_quant_prep.model.loading import deserialize
from onnx_quant_prep.model.model import Model, is_weight
from onnx_quant_prep.model.walk import all_graphs, defined_values, name_of, replace_value


def lift_weights(model: Model) -> Model:
    """Make every large constant an initializer of the main graph, in place."""
    main = model.graph
    # Old exporters list every weight as an input too, which hides that it is constant.
    for value in [value for value in main.inputs if value.is_initializer()]:
        main.inputs.remove(value)
    model.ir_model.ir_version = max(model.ir_model.ir_version, 4)
    for graph in all_graphs(main):
        for value in defined_values(graph):
            tensor = stored(value)
            in_place = graph is main and value.is_initializer()
            if tensor is None or not is_weight(tensor) or in_place or value.is_graph_output():
                continue
            lifted = ir.Value(const_value=ir.Tensor(tensor.numpy()))
            replace_value(value, lifted)
            main.register_initializer(lifted)
    return model.pruned()


def raise_opset(model: Model, opset: int) -> Model:
    """Convert to `opset` if the model is older. Inputs, outputs and metadata stay as they are."""
    if model.opset >= opset:
        return model
    original = model.with_weights_as_inputs()
    try:
        converted = version_converter.convert_version(original, opset)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise InputError(
            f"the model has opset {model.opset}, INT8 needs {opset}, and ONNX cannot convert it: "
            f"{first_line(error)}. Export it with opset {opset} or later."
        ) from error
    for old, new in (
        (original.graph.node, converted.graph.node),
        (original.graph.initializer, converted.graph.initializer),
        (original.opset_import, converted.opset_import),
    ):
        del old[:]
        old.extend(new)
    original.ir_version = max(original.ir_version, 7)
    result = deserialize(original, "the converted model")
    weights = model.weights
    for value in [value for value in result.graph.inputs if value.name in weights]:
        result.graph.inputs.remove(value)
        value.const_value = ir.Tensor(weights[name_of(value)], name=value.name)
        result.graph.register_initializer(value)
    return result
