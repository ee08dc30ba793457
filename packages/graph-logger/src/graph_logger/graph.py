"""The recorded graph, as plain data that holds no tensor and needs no PyTorch."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

Shape = tuple[int | None, ...]
"""The sizes of a tensor. A size is None where it is ragged or symbolic."""


@dataclass(slots=True, frozen=True)
class Output:
    """A tensor that a node gives."""

    shape: Shape
    dtype: str


@dataclass(slots=True)
class Node:
    """One step of the pass.

    Attributes:
        id: The node's position in `Graph.nodes`. Every edge runs from a lower id to a higher.
        kind: "input", "op" or "output"; "buffer" or "constant" for a tensor that the model holds;
            "update" for the new value of a buffer; "untracked" for a tensor of unseen origin.
        op: The function that ran, such as "linear" or "add_". For other kinds, the kind.
        module: The dotted path of the innermost running module; "" for the model itself.
        outputs: The tensors that the node gives. Empty where a value leaves PyTorch.
        name: What an input, output, buffer or constant is called.
        parameters: The names of the parameters that the node reads.
        parameter_count: The number of elements in those parameters.
        flops: Two per multiply-add of a matrix product, convolution, attention or recurrent
            layer. None for other ops.
        source: "file:line" of the call, in the innermost code that is not PyTorch's own.
        code: The text of that line.
        arguments: The op's arguments other than tensors, as text.
        detached: Whether gradients stop here, as at `detach()` or under `no_grad()`.
        call: The position in `Graph.calls` of the module call that the node is part of.
    """

    id: int
    kind: str
    op: str
    module: str
    outputs: tuple[Output, ...]
    name: str = ""
    parameters: tuple[str, ...] = ()
    parameter_count: int = 0
    flops: int | None = None
    source: str = ""
    code: str = ""
    arguments: str = ""
    detached: bool = False
    call: int | None = None

    @property
    def shapes(self) -> tuple[Shape, ...]:
        """The shape of each output."""
        return tuple(output.shape for output in self.outputs)

    @property
    def dtypes(self) -> tuple[str, ...]:
        """The dtype of each output, such as "float32"."""
        return tuple(output.dtype for output in self.outputs)


@dataclass(slots=True)
class Edge:
    """A dependency between two nodes.

    Attributes:
        source: The id of the node that gives the value.
        target: The id of the node that takes it.
        output: Which of the source's outputs it is.
        kind: "data"; "view" where the source wrote into memory that the target reads through
            another tensor; "shape" where only shape, dtype or device is read; "lost" for the
            likely route of a value that travelled outside PyTorch.
    """

    source: int
    target: int
    output: int = 0
    kind: str = "data"


@dataclass(slots=True)
class Module:
    """A module of the model, whether it ran or not.

    Attributes:
        name: Its dotted path; "" for the model itself.
        type: The name of its class.
        defined_in: The Python module that defines the class.
        settings: What its `extra_repr()` says.
        parameters: The parameters that it holds itself. A tied one goes by its first name.
    """

    name: str
    type: str
    defined_in: str = ""
    settings: str = ""
    parameters: tuple[str, ...] = ()


@dataclass(slots=True)
class Call:
    """One call of a submodule, and the position in `Graph.calls` of the call that made it."""

    module: str
    parent: int | None = None


@dataclass(slots=True)
class Parameter:
    """A parameter of the model, whether it was read or not."""

    name: str
    shape: Shape
    dtype: str
    trainable: bool = True

    @property
    def count(self) -> int:
        """The number of elements."""
        return 0 if None in self.shape else math.prod(self.shape)  # type: ignore[arg-type]


@dataclass(slots=True)
class Finding:
    """Something in the graph that is often a mistake.

    Attributes:
        kind: "unused_parameter", "detached_parameter", "unregistered_parameter", "detached_path",
            "uncalled_module" or "lost_edge".
        name: The parameter or module that it is about, or the place in the model.
        message: What is the matter with it.
        nodes: The ids of the nodes to look at.
    """

    kind: str
    name: str
    message: str
    nodes: tuple[int, ...] = ()


@dataclass(repr=False)
class Graph:
    """What one pass of a model did. `capture`, `record`, `GraphLogger` and `load` make one."""

    name: str
    nodes: tuple[Node, ...]
    edges: tuple[Edge, ...]
    modules: tuple[Module, ...]
    calls: tuple[Call, ...]
    parameters: tuple[Parameter, ...]
    findings: tuple[Finding, ...]

    @property
    def parameter_count(self) -> int:
        """The number of elements in all parameters, tied ones counted once."""
        return sum(parameter.count for parameter in self.parameters)

    @property
    def flops(self) -> int:
        """The sum of the nodes' known FLOPs."""
        return sum(node.flops or 0 for node in self.nodes)

    def save(self, path: str | os.PathLike[str], *, depth: int | None = None) -> Path:
        """Write the graph as `.html`, `.svg`, `.dot` or `.json`, and return the path.

        `depth` is how many levels of a picture are drawn open; 0 is the top level alone. By
        default the choice follows the size of the model. JSON always holds the whole graph.
        """
        from graph_logger.formats import save

        return save(self, Path(path), depth)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Graph":
        """Read a `.json` file that `save` wrote, or raise `GraphFileError`."""
        from graph_logger.formats.json_file import load

        return load(Path(path))

    def __str__(self) -> str:
        from graph_logger.formats.table import to_table

        return to_table(self)

    def __repr__(self) -> str:
        return (
            f"<Graph of {self.name}: {len(self.nodes)} nodes, {len(self.edges)} edges, "
            f"{len(self.findings)} findings>"
        )

    def _repr_svg_(self) -> str:
        from graph_logger.formats.svg import to_svg

        return to_svg(self)
