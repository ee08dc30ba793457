"""Applying a recipe to a model without a search."""

from onnx_quant_prep.calibrate.options import Fitter
from onnx_quant_prep.calibrate.shared_grids import with_integer_sums
from onnx_quant_prep.calibrate.smoothing import Setting
from onnx_quant_prep.calibrate.stages import StagedModel
from onnx_quant_prep.calibrate.statistics import calibrate
from onnx_quant_prep.errors import InputError, unknown_node
from onnx_quant_prep.measure.evaluator import Evaluator
from onnx_quant_prep.measure.targets import Score
from onnx_quant_prep.model.model import Model
from onnx_quant_prep.model.naming import module_path
from onnx_quant_prep.rewrite.scheme import OutputFormat, Plan, Scheme, has_float_channels
from onnx_quant_prep.rewrite.streams import blocks_of
from onnx_quant_prep.search.explain import skipped_reports
from onnx_quant_prep.search.records import NodeReport
from onnx_quant_prep.select.candidates import Candidates
from onnx_quant_prep.select.nodes import QuantizableNode


def check_fit(plan: Plan, output_format: OutputFormat, candidates: Candidates) -> None:
    """The recipe must name nodes of this model, and all or none of those that share a weight."""
    nodes = {node.name: node for node in candidates.nodes}
    reasons = {each.node.name: each.reason for each in candidates.skipped}
    if not plan:
        raise InputError("the recipe quantizes no node.")
    for name, scheme in plan.items():
        if name in reasons:
            raise InputError(f"the recipe's node {name!r} cannot be quantized: {reasons[name]}.")
        if name not in nodes:
            raise unknown_node("with a weight has the recipe's name", name, nodes)
        if scheme.mode == "dynamic" and output_format.batch_independent:
            raise InputError(
                f"the recipe's mode 'dynamic' makes a row of {name!r} depend on its batch. Use "
                "another mode, or set the recipe's 'batch_independent' to false."
            )
        if scheme.mode not in output_format.modes(nodes[name]):
            raise InputError(f"the recipe's mode {scheme.mode!r} does not apply to {name!r}.")
        if scheme.integer_sum and output_format.format == "qdq":
            raise InputError(f"the QDQ form has no 'integer_sum'. Remove it from {name!r}.")
        channels = nodes[name].in_channels if has_float_channels(nodes[name], scheme.mode) else 0
        if max(scheme.float_channels, default=-1) >= channels:
            raise InputError(f"the recipe's 'float_channels' are no channels of a MatMul {name!r}.")
    for group in candidates.groups:
        if len({node.name in plan for node in group}) > 1:
            names = ", ".join(node.name for node in group)
            raise InputError(f"{names} share a weight, so the recipe must list all or none.")


def is_complete(node: QuantizableNode, scheme: Scheme, output_format: OutputFormat) -> bool:
    """Whether the scheme holds all the calibration that its mode needs, in the node's sizes."""
    if not node.is_calibrated:
        return scheme.divisor is None and scheme.mean is None and scheme.loadings is None
    static = scheme.mode == "static"
    needs_reach = static and node.kind == "conv" and output_format.format != "qdq"
    expected = (
        (scheme.mean, None if scheme.mean is None else node.in_channels),
        (scheme.divisor, None if scheme.alpha is None else node.in_channels),
        (scheme.output_reach, node.out_channels if needs_reach else None),
        (scheme.loadings, None if scheme.spread is None else node.weight.shape[1]),
    )
    sized = all((None if vector is None else len(vector)) == size for vector, size in expected)
    return sized and static == (scheme.input_range is not None)


def recalibrate(
    plan: Plan, output_format: OutputFormat, candidates: Candidates, evaluator: Evaluator
) -> Plan:
    """The same modes and settings, fitted to the weights and samples at hand."""
    nodes = [node for node in candidates.nodes if node.name in plan]
    feeds = evaluator.samples.calibration_feeds(evaluator.progress)
    calibration = calibrate(StagedModel(evaluator.model, nodes), nodes, feeds)
    for node in nodes:
        if problem := calibration.problem(node.name):
            raise InputError(f"cannot calibrate {node.name!r}: {problem}. Give other samples.")
    fitter = Fitter(nodes, calibration, output_format)
    decided = [(node, plan[node.name]) for node in nodes]
    fitted = {
        node.name: fitter.scheme(node, old.mode, Setting(old.alpha, len(old.float_channels)))
        for node, old in decided
    }
    marked = [
        block
        for block in blocks_of(nodes, fitted)
        if all(plan[node.name].integer_sum for node in block.writers)
    ]
    return with_integer_sums(fitted, marked, calibration)


def confirm(model: Model, evaluator: Evaluator) -> Score:
    """The held-out score of a recipe's model. A miss of the target raises."""
    target = evaluator.target
    score = evaluator.on_held_out_rows(model)
    if not target.met_by(score, with_margin=False):
        raise target.miss(score, "by this recipe")
    long_stream = evaluator.on_long_stream(model)
    if long_stream and long_stream.headroom(target, with_margin=False) < 0:
        raise long_stream.miss(target, "by this recipe")
    return score


def recipe_reports(plan: Plan, reasons: dict[str, str], candidates: Candidates) -> list[NodeReport]:
    reports = []
    for node in candidates.nodes:
        scheme = str(plan[node.name]) if node.name in plan else None
        reason = None if scheme else reasons.get(node.name, "not in the recipe")
        names = node.name, node.node.op_type, module_path(node.node)
        reports.append(NodeReport(*names, scheme, reason))
    return reports + skipped_reports(candidates.skipped)
