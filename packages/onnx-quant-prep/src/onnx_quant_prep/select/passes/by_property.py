"""Nodes chosen by operator type, name or PyTorch module. What matches nothing is an error."""

from abc import abstractmethod
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import ClassVar

import onnx_ir as ir

from onnx_quant_prep.errors import unknown_node
from onnx_quant_prep.model.naming import module_path
from onnx_quant_prep.select.passes.base import MatchingPass, strings


class _ByProperty(MatchingPass):
    described: ClassVar[str]

    def __init__(self, *patterns: str) -> None:
        self.patterns = strings(self, patterns)

    @abstractmethod
    def _value(self, node: ir.Node) -> str: ...

    def fits(self, value: str, pattern: str) -> bool:
        """Whether the pattern matches all of a node's operator type, name or module path."""
        # Brackets are common in node names, so only * and ? are special.
        return fnmatchcase(value, pattern.replace("[", "[[]"))

    def _match(self, graph: ir.Graph) -> Iterator[ir.Node]:
        values = [(node, self._value(node)) for node in graph.all_nodes()]
        for pattern in self.patterns:
            found = [node for node, value in values if value and self.fits(value, pattern)]
            if not found:
                raise unknown_node(self.described, pattern, {value for _, value in values})
            yield from found


class _ByOpType(_ByProperty):
    described = "of type"

    def _value(self, node: ir.Node) -> str:
        return node.op_type


class _ByName(_ByProperty):
    described = "named"

    def _value(self, node: ir.Node) -> str:
        return str(node.name)


class _ByModule(_ByProperty):
    described = "in module"

    def _value(self, node: ir.Node) -> str:
        return module_path(node)

    def fits(self, value: str, pattern: str) -> bool:
        """Whole components may match anywhere in the path, since exporters add prefixes."""
        return super().fits(f".{value}.", f"*.{pattern}.*")


class ExcludeOpTypes(_ByOpType):
    """Excludes nodes of these operator types: `ExcludeOpTypes("Conv", "Gather")`.

    Args:
        *patterns: Operator types, with `*` and `?` as wildcards. Each must match a node.
    """


class IncludeOpTypes(_ByOpType):
    """Includes nodes of these operator types.

    Args:
        *patterns: Operator types, with `*` and `?` as wildcards. Each must match a node.
    """

    includes = True


class ExcludeNodes(_ByName):
    """Excludes nodes by name: `ExcludeNodes("/head/*")`.

    Args:
        *patterns: Node names, with `*` and `?` as wildcards. Each must match a node.
    """


class IncludeNodes(_ByName):
    """Includes nodes by name.

    Args:
        *patterns: Node names, with `*` and `?` as wildcards. Each must match a node.
    """

    includes = True


class ExcludeModules(_ByModule):
    """Excludes all that is inside these PyTorch modules: `ExcludeModules("layer.*.ffn")`.

    Args:
        *patterns: Module paths or whole parts of them, with `*` and `?` as wildcards. Each must
            match a node.
    """


class IncludeModules(_ByModule):
    """Includes all that is inside these PyTorch modules.

    Args:
        *patterns: Module paths or whole parts of them, with `*` and `?` as wildcards. Each must
            match a node.
    """

    includes = True
