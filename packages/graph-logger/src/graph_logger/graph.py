"""The recorded graph, as plain data that holds no tensor and needs no PyTorch."""

import math
import os
from dataclasses import dataclass, replace
from pathlib import Path

Shape = tuple[int | None, ...]
"""The sizes of a tensor. A size is None where it is ragged or symbolic."""


@dataclass(slots=True, frozen=True)
class Output:
    """The shape and dtype of a tensor.

    Attributes:
        shape: Its sizes. A size is None where it is ragged or symbolic.
        dtype: Its dtype, such as "float32".
    """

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
        arguments: The op's arguments other than tensors, as text. A number from the batch is
            given by its source, such as `<item_1>`, and one that may be from it by its type.
        operands: What stands in each place of the call, such as "#1, weight, _, min=#2". Tensors
            are numbered in the order of their edges, and `_` is one of the `arguments`.
        detached: Whether gradients stop here, as at `detach()` or under `no_grad()`.
        call: The position in `Graph.calls` of the module call that the node is part of.
        uncounted: Whether the op may do matrix work that `flops` lacks, as a custom kernel may.
        error: The exception that ended the pass here, as "Type: message". Otherwise empty.
        inputs: The tensors that the failing op was given. Empty for other nodes.
        seconds: How long the op ran in the forward pass. This field and those below are filled
            only with `measure=True`.
        backward_seconds: How long its backward pass took, with any run again by a checkpoint.
        held_bytes: The memory that it had allocated and that was still held at the step's peak.
        output_bytes: The new memory that its outputs take. A view or an in-place op takes none.
        saved_bytes: The memory that it keeps alive for the backward pass, leaving out parameters,
            buffers and whatever an earlier node keeps already.
        output_range: The least and the greatest finite value in its outputs.
        non_finite: Which of "nan", "inf" and "-inf" occur in its outputs.
        difference: From `compare`, the distance of its output from the other model's, relative
            to their size: 0 if they are equal, and at most 1. None if it has no counterpart.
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
    uncounted: bool = False
    error: str = ""
    inputs: tuple[Output, ...] = ()
    seconds: float | None = None
    output_bytes: int | None = None
    saved_bytes: int | None = None
    output_range: tuple[float, float] | None = None
    non_finite: tuple[str, ...] = ()
    operands: str = ""
    backward_seconds: float | None = None
    held_bytes: int | None = None
    difference: float | None = None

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
    """One call of a submodule.

    Attributes:
        module: The submodule's dotted path.
        parent: The position in `Graph.calls` of the call that made it; None for the model's own.
    """

    module: str
    parent: int | None = None


@dataclass(slots=True)
class Parameter:
    """A parameter of the model, whether it was read or not.

    Attributes:
        name: Its dotted path. A tied parameter goes by its first name.
        shape: Its whole shape, even if this process holds only a shard.
        dtype: Its dtype, such as "float32".
        trainable: Whether it requires a gradient.
    """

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
    """Something in the graph that is often a mistake, or is worth knowing.

    Attributes:
        kind: Such as "error", "non_finite" or "unused_parameter". The manual lists them all.
        name: The parameter or module that it is about, or the place in the model.
        message: What is the matter with it.
        nodes: The ids of the nodes to look at.
        severity: "warning" if the pass broke or will not train as it should; otherwise "note".
    """

    kind: str
    name: str
    message: str
    nodes: tuple[int, ...] = ()
    severity: str = "warning"


@dataclass(slots=True)
class Holder:
    """A line of code whose tensors were held at the peak of memory.

    Attributes:
        module: The module that ran it. A `*` stands for the indices of several similar modules.
        source: "file:line", or empty if no line of the model made the tensors.
        phase: "forward", "backward", "recompute" (by a checkpoint) or "optimizer".
        bytes: How much it held.
        node: The id of the node that held most of that, if there is one.
    """

    module: str
    source: str
    phase: str
    bytes: int
    node: int | None = None


@dataclass(slots=True)
class Moment:
    """A point on the timeline of memory.

    Attributes:
        phase: What was running, as in `Holder`.
        bytes: The most that the step held since the point before.
        node: The id of the node that was running then, if there is one.
    """

    phase: str
    bytes: int
    node: int | None = None


@dataclass(slots=True)
class Memory:
    """What a measured step held on the device where it held most.

    Attributes:
        device: Such as "cpu" or "cuda:0".
        peak_bytes: The most that the step held at once of what it allocated itself.
        parameter_bytes: The size of the parameters, which are not part of the peak.
        gradient_bytes: The size of the gradients. Those that the step made are part of the peak.
        optimizer_bytes: The size of the optimizer's state; 0 if none was seen.
        holders: The lines that held most at the peak, the largest first.
        timeline: The memory held as the step went on, in at most 400 points.
    """

    device: str
    peak_bytes: int
    parameter_bytes: int = 0
    gradient_bytes: int = 0
    optimizer_bytes: int = 0
    holders: tuple[Holder, ...] = ()
    timeline: tuple[Moment, ...] = ()


@dataclass(repr=False)
class Graph:
    """What one pass of a model did. `capture`, `record`, `GraphLogger` and `load` make one.

    `print(graph)` shows a table of the modules and the findings, and a notebook shows the viewer.

    Attributes:
        name: The name of the model's class.
        nodes: The steps of the pass, in the order in which they ran.
        edges: The dependencies between the nodes.
        modules: All of the model's modules, the model itself first.
        calls: Each call of a submodule.
        parameters: All of the model's parameters.
        findings: The warnings and the notes.
        memory: The peak of memory and what held it. None if the pass was not measured.
        occasion: Which pass it was, such as "step 512, micro-batch 2, rank 1" for a failure.
    """

    name: str
    nodes: tuple[Node, ...]
    edges: tuple[Edge, ...]
    modules: tuple[Module, ...]
    calls: tuple[Call, ...]
    parameters: tuple[Parameter, ...]
    findings: tuple[Finding, ...]
    memory: Memory | None = None
    occasion: str = ""

    @property
    def parameter_count(self) -> int:
        """The number of elements in all parameters, tied ones counted once."""
        return sum(parameter.count for parameter in self.parameters)

    @property
    def trainable_parameter_count(self) -> int:
        """The number of elements in the parameters that require a gradient."""
        return sum(parameter.count for parameter in self.parameters if parameter.trainable)

    @property
    def flops(self) -> int:
        """The sum of the nodes' known FLOPs. It is a lower bound if a node is `uncounted`."""
        return sum(node.flops or 0 for node in self.nodes)

    @property
    def seconds(self) -> float | None:
        """The sum of the nodes' times, or None if the pass was not measured."""
        times = [node.seconds for node in self.nodes if node.seconds is not None]
        return sum(times) if times else None

    @property
    def backward_seconds(self) -> float | None:
        """The sum of the nodes' backward times, or None if no backward pass was measured."""
        times = [n.backward_seconds for n in self.nodes if n.backward_seconds is not None]
        return sum(times) if times else None

    @property
    def peak_bytes(self) -> int | None:
        """The most memory that the step held at once, or None if it was not measured."""
        return None if self.memory is None else self.memory.peak_bytes

    @property
    def warnings(self) -> tuple[Finding, ...]:
        """The findings that are more than notes."""
        return tuple(finding for finding in self.findings if finding.severity == "warning")

    def ignore(self, *patterns: str) -> "Graph":
        """A copy without some findings, as `ignore=` does for `record` and the callbacks.

        Args:
            *patterns: Each is a kind of finding, the name of a parameter or module (which covers
                all that is inside it), or a name with the wildcards `*` and `?`.

        Examples:
            >>> import torch
            >>> from graph_logger import capture
            >>> model = torch.nn.Linear(4, 2)
            >>> model.spare = torch.nn.Parameter(torch.ones(1))
            >>> graph = capture(model, torch.ones(4))
            >>> len(graph.warnings), len(graph.ignore("spare").warnings)
            (1, 0)
        """
        from graph_logger.ignoring import checked_patterns, remaining

        return replace(self, findings=remaining(self, checked_patterns(patterns)))

    def save(self, path: str | os.PathLike[str], *, depth: int | None = None) -> Path:
        """Write the graph to a file, which is replaced in one step.

        Args:
            path: A name that ends in `.html`, `.svg`, `.dot` or `.json`. Missing folders are made.
            depth: How many levels of a picture are drawn open; 0 is the top level alone. By
                default the choice follows the size of the model. JSON holds the whole graph.

        Raises:
            ValueError: The suffix is unknown, or `depth` is not a whole number from 0 up.
            OSError: The file cannot be written.
        """
        from graph_logger.formats import save

        return save(self, path, depth)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Graph":
        """Read the `.json` file that this or an earlier release saved. It needs no PyTorch.

        Raises:
            GraphFileError: The file is damaged, is not a graph, or is from a newer release.
            OSError: The file cannot be read.
        """
        from graph_logger.formats.json_file import load

        return load(os.fspath(path))

    def __str__(self) -> str:
        from graph_logger.formats.table import to_table

        return to_table(self)

    def __repr__(self) -> str:
        return (
            f"<Graph of {self.name}: {len(self.nodes)} nodes, {len(self.edges)} edges, "
            f"{len(self.findings)} findings>"
        )

    def _repr_html_(self) -> str:
        from graph_logger.formats.html import framed, to_html

        return framed(to_html(self), height="560px")

    def _repr_svg_(self) -> str:
        from graph_logger.formats.svg import to_svg

        return to_svg(self)
