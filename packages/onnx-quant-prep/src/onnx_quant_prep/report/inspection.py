"""What a model holds, without running it."""

import textwrap
from collections import Counter
from typing import Any

from onnx import ValueInfoProto

from onnx_quant_prep.data.signature import tensor_spec
from onnx_quant_prep.model.loading import ModelSource, load
from onnx_quant_prep.model.naming import module_path
from onnx_quant_prep.model.preparing import lift_weights
from onnx_quant_prep.model.walk import all_nodes, name_of
from onnx_quant_prep.report.text import size, table
from onnx_quant_prep.select.candidates import find_candidates
from onnx_quant_prep.select.preprocessor import QuantizationPreprocessor, select
from onnx_quant_prep.simplify.folding import fold_weights


def inspect_model(
    source: ModelSource, preprocessor: QuantizationPreprocessor | None, *, every_node: bool
) -> dict[str, Any]:
    loaded = load(source)
    selection = None if preprocessor is None else select(preprocessor, loaded.model)
    nodes = [
        {"name": name_of(node), "op_type": node.op_type, "module": module_path(node)}
        for node in all_nodes(loaded.model.graph)
    ]
    model = fold_weights(lift_weights(loaded.model))
    found = find_candidates(model, selection)
    graph = model.proto.graph
    weights = {node.name: list(node.weight.shape) for node in found.nodes}
    reasons = {each.node.name: each.reason for each in found.skipped}
    listed = []
    for node in nodes:
        name = node["name"]
        if every_node or name in weights or name in reasons:
            excluded = selection is not None and name in selection.exclude
            reason = reasons.get(name, "excluded by your selection" if excluded else None)
            facts = {"candidate": name in weights, "weight": weights.get(name), "reason": reason}
            listed.append(node | facts)
    return {
        "model": loaded.label,
        "bytes": loaded.size,
        "opset": model.opset,
        "quantized": model.quantized_operator() is not None,
        "inputs": {value.name: _described(value) for value in graph.input},
        "outputs": {value.name: _described(value) for value in graph.output},
        "operators": dict(Counter(node["op_type"] for node in nodes).most_common()),
        "nodes": listed,
    }


def _described(value: ValueInfoProto) -> str:
    return str(tensor_spec(value) or value.type.WhichOneof("value") or "?").removesuffix("_type")


def render_inspection(facts: dict[str, Any]) -> str:
    state = ", already quantized" * facts["quantized"]
    overview = [("model", facts["model"], f"{size(facts['bytes'])}, opset {facts['opset']}{state}")]
    for kind in "input", "output":
        overview += [(kind, name, described) for name, described in facts[f"{kind}s"].items()]
    operators = ", ".join(f"{count} {name}" for name, count in facts["operators"].items())
    rows = [
        (
            *(
                node["name"],
                node["op_type"],
                node["module"],
                "×".join(map(str, node["weight"] or [])),
            ),
            "candidate" if node["candidate"] else node["reason"] or "",
        )
        for node in facts["nodes"]
    ]
    nodes = table(("Node", "Operator", "Module", "Weight", "INT8"), rows)
    return "\n\n".join([table((), overview), textwrap.fill(operators, 100), nodes])
