"""Carrying a recipe's decisions over from a version whose models did not look after each row."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from onnx_quant_prep.errors import TargetNotMetError
from onnx_quant_prep.measure.evaluator import Evaluator
from onnx_quant_prep.model.model import Model
from onnx_quant_prep.rewrite.scheme import OutputFormat, Plan, Scheme
from onnx_quant_prep.search.costs import EstimatedCosts, fallback_share, is_estimated, time_models
from onnx_quant_prep.search.replay import confirm, recalibrate
from onnx_quant_prep.select.candidates import Candidates

_TIMING_SECONDS = 1.0


def migrate(
    plan: Plan, earlier: OutputFormat, current: OutputFormat, candidates: Candidates
) -> Plan:
    """No input is rounded more coarsely than it was, so this needs no samples."""
    nodes = {node.name: node for node in candidates.nodes}
    migrated = dict(plan)
    for name in plan.keys() & nodes.keys():
        node = nodes[name]
        scheme = plan[name]
        has_fixed_grid = scheme.mode == "static" and current.format != "qdq"
        shared_a_grid = earlier.depends_on_batch(scheme) and not earlier.batch_independent
        must_part = shared_a_grid and current.batch_independent
        if node.kind == "matmul" and (has_fixed_grid or must_part):
            migrated[name] = replace(scheme, mode="per-row", input_range=None, own_zero_point=True)
        elif must_part:
            migrated[name] = _weight_only(scheme)
    return migrated


def settle_grids(
    plan: Plan,
    output_format: OutputFormat,
    candidates: Candidates,
    evaluator: Evaluator | None,
    build: Callable[[Plan], Model],
) -> Plan:
    """A migrated plan's static nodes stay so only if samples show that they are worth it.

    Its grids have so little room that nearly every row of a deep network takes the fallback, and
    wider ones may miss the target. As in a search, raw pixels and sound are never rounded.
    """
    static = {name: scheme for name, scheme in plan.items() if scheme.mode == "static"}
    if not static or output_format.format == "qdq":
        return plan
    plan = plan | {name: _weight_only(scheme) for name, scheme in static.items()}
    raw = {node.name for node in candidates.nodes if node.reads_raw_signal}
    stored = {name: scheme for name, scheme in static.items() if name not in raw}
    if evaluator is not None and stored:
        for grids in recalibrate(stored, output_format, candidates, evaluator), stored:
            if _is_worth_it(build(plan | grids), output_format, evaluator):
                return plan | grids
    return plan


def migration_notes(stored: Plan, plan: Plan, *, has_samples: bool) -> Iterator[str]:
    yield "The recipe is of an earlier version, and was migrated. Save it again to keep the result."
    modes = {plan[name].mode for name, scheme in stored.items() if scheme.mode == "static"}
    if "weight-only" in modes and "static" not in modes:
        remedy = "Search again" if has_samples else "Give samples with the earlier recipe"
        yield (
            "Its static grids are not known to be both right and fast, so those nodes keep their "
            f"int8 weights and compute in float. {remedy} to get their speed back."
        )


def _is_worth_it(model: Model, output_format: OutputFormat, evaluator: Evaluator) -> bool:
    """Whether it meets the target, and is faster than float with its fallbacks."""
    try:
        confirm(model, evaluator)
    except TargetNotMetError:
        return False
    share = 1 - EstimatedCosts.SAVINGS["static"]
    if not is_estimated(output_format):
        before, after = time_models(evaluator, [evaluator.model, model], _TIMING_SECONDS)
        share = after / before
    return share + fallback_share(evaluator, model) < 1


def _weight_only(scheme: Scheme) -> Scheme:
    """It keeps all that the rounding of the weights depends on, and the correction for that."""
    return replace(
        scheme,
        mode="weight-only",
        input_range=None,
        output_reach=None,
        integer_sum=False,
        integer_pool=False,
    )
