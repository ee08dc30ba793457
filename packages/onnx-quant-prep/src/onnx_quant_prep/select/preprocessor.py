"""Running passes over a model and merging what they select."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

from onnx_quant_prep.errors import InputError, unknown_node
from onnx_quant_prep.io.files import PathLike
from onnx_quant_prep.model.loading import ModelSource, load
from onnx_quant_prep.model.model import Model
from onnx_quant_prep.model.walk import all_nodes, is_op, name_of
from onnx_quant_prep.select.config import passes_from_config
from onnx_quant_prep.select.passes.base import MatchingPass, PreprocessorPass, matched
from onnx_quant_prep.select.selection import Selection, Unrestricted


class QuantizationPreprocessor:
    """A list of passes that together say which nodes to quantize and which to leave alone.

    Examples:
        >>> import onnx.parser
        >>> from onnx_quant_prep import ExcludeOpTypes, QuantizationPreprocessor
        >>> model = onnx.parser.parse_model(
        ...     '<ir_version: 10, opset_import: ["": 18]>'
        ...     "g (float[n] x) => (float[n] y) { [last] y = Softmax(x) }"
        ... )
        >>> to_quantize, to_exclude = QuantizationPreprocessor([ExcludeOpTypes("Softmax")]).collect(
        ...     model
        ... )
        >>> to_exclude
        {'last'}
    """

    def __init__(self, passes: Iterable[PreprocessorPass] = ()) -> None:
        self._passes: list[PreprocessorPass] = []
        for target in passes:
            self.register_pass(target)

    @classmethod
    def from_config(cls, config: Mapping[str, Any] | PathLike) -> Self:
        """Build the passes listed under `passes` in a mapping, or in a TOML or JSON file.

        Raises:
            InputError: The file cannot be read, or it names an unknown pass or key.
        """
        preprocessor = cls()
        for target in passes_from_config(config):
            preprocessor.register_pass(target)
        return preprocessor

    def register_pass(self, target: PreprocessorPass) -> None:
        """Add a pass. One that is already there, or an equal built-in one, is ignored.

        It is an instance of a pass, or any function with the same arguments and result.
        """
        if isinstance(target, type) or not callable(target):
            raise InputError(f"a pass is an instance, such as ExcludeGeLUNodes(), not {target!r}.")
        if target not in self._passes:
            self._passes.append(target)

    def collect(self, model_or_path: ModelSource) -> tuple[set[str], set[str]]:
        """Run the passes over a model, which is not changed. Exclusion wins.

        Unnamed and repeated nodes go by the names that `onnx-quant-prep inspect` shows, and
        `onnxruntime_arguments` gives a model that has them. A Gemm `a` is listed as `a_MatMul`
        too, because ONNX Runtime's dynamic quantizer renames it before it reads these lists.

        Args:
            model_or_path: A path, bytes or a ModelProto.

        Returns:
            The names of the nodes to quantize, which is empty when no pass includes any, and the
            names of those to exclude.

        Raises:
            InputError: The model cannot be read, or a pass returns something else than two sets.
            UnknownNodeError: A pattern or a name matches no node.
        """
        model = load(model_or_path).model
        selection = select(self, model)
        aliases = gemm_aliases(model)

        def with_aliases(names: set[str]) -> set[str]:
            return names | {alias for alias, name in aliases.items() if name in names}

        include = Unrestricted() if selection.include is None else with_aliases(selection.include)
        return include, with_aliases(selection.exclude)


def gemm_aliases(model: Model) -> dict[str, str]:
    """The names that ONNX Runtime's dynamic quantizer gives the Gemms, each with the real one."""
    gemms = [name_of(node) for node in all_nodes(model.graph) if is_op(node, "Gemm")]
    taken = model.node_names()
    return {f"{name}_MatMul": name for name in gemms if f"{name}_MatMul" not in taken}


def select(preprocessor: QuantizationPreprocessor, model: Model) -> Selection:
    if not isinstance(preprocessor, QuantizationPreprocessor):
        raise InputError(
            f"`preprocessor` is a QuantizationPreprocessor, not {preprocessor!r}. Make one with "
            "QuantizationPreprocessor([passes]) or QuantizationPreprocessor.from_config(file)."
        )
    selection = Selection(None, set())
    for target, answer in _answers(preprocessor._passes, model):
        if not isinstance(answer, tuple | list) or len(answer) != 2:
            raise InputError(f"{target!r} must return (to_quantize, to_exclude), not {answer!r}.")
        include, exclude = (checked_names(names, model.node_names()) for names in answer)
        # Optimum's excluding passes return an empty set to mean no opinion.
        if (
            include
            or getattr(target, "includes", False)
            or (answer[0] is not None and answer[1] is None)
        ):
            selection.include = (selection.include or set()) | include
        selection.exclude |= exclude
    if selection.include is not None:
        selection.include -= selection.exclude
    return selection


def _answers(passes: list[PreprocessorPass], model: Model) -> Iterator[tuple[object, object]]:
    """Only a pass of the user's own needs a ModelProto, which is a second copy of the weights."""
    helper = None
    for target in passes:
        if isinstance(target, MatchingPass) and type(target).__call__ is MatchingPass.__call__:
            yield target, matched(target, model.graph)
            continue
        # This import extends sys.path, so it waits until it is needed.
        from onnxruntime.transformers.onnx_model import OnnxModel

        helper = helper or OnnxModel(model.to_proto())
        yield target, target(helper.model, helper)


def checked_names(names: Iterable[str] | None, known: set[str]) -> set[str]:
    if isinstance(names, str):
        raise InputError(f"node names come as a set, not as the one string {names!r}.")
    wanted = set(names or ())
    for name in sorted(map(str, wanted - known)):
        raise unknown_node("named", name, known)
    return wanted
