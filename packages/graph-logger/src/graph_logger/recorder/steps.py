"""A node while it is recorded, with what the findings need and the finished graph does not keep."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import torch

from graph_logger.recorder.compat import FunctionScope
from graph_logger.recorder.scopes import Site

Link = tuple[int, int, str]
"""An incoming edge: the source step, which of its outputs, and the kind of edge."""

Source = tuple[int, int] | str
"""What an op reads: a step and which of its outputs, or a parameter's name."""

Spec = tuple[tuple[Any, ...], torch.dtype]
"""A tensor's shape and dtype."""


class BadGradient(NamedTuple):
    """The first non-finite gradient of a chain that reached a parameter or an input.

    Attributes:
        function: The name of the autograd node that gave it.
        kinds: Which of "nan", "inf" and "-inf" it held.
    """

    function: str
    kinds: frozenset[str]
    dtype: torch.dtype


class Failure(NamedTuple):
    """An exception as text, and the tensors that the failing op was given."""

    error: str
    inputs: tuple[Spec, ...]


@dataclass(slots=True)
class Measurement:
    """What `measure=True` notes of a step.

    Attributes:
        non_finite: For each output, which of "nan", "inf" and "-inf" occur in it.
        bad_parameters: The parameters that it read and that hold such values.
        bad_statistics: Such values that it wrote into the running statistics of a norm.
        bad_gradient: Set if a harmful gradient began in the step's backward pass.
        raised_in_backward: The autograd node of this step that raised, if one did.
    """

    seconds: float | None = None
    backward_seconds: float | None = None
    output_bytes: int | None = None
    saved_bytes: int | None = None
    output_range: tuple[float, float] | None = None
    non_finite: tuple[frozenset[str], ...] = ()
    bad_parameters: tuple[str, ...] = ()
    bad_statistics: frozenset[str] = frozenset()
    bad_gradient: BadGradient | None = None
    raised_in_backward: str = ""


class Step:
    """One op, input or output. The class attributes are the defaults, so few need setting."""

    name = ""
    parameters: tuple[str, ...] = ()
    keywords: dict[str, Any] | None = None
    # The numbers that are known not to be data, each as (type, value). None if all are.
    safe_numbers: frozenset[Any] | None = None
    # The sources of the arguments that come straight from the batch, by their ids.
    data_names: dict[int, str] | None = None
    # What the step is beyond its kind. An op that writes to a parameter or buffer updates state.
    role: Literal["", "loss", "unregistered parameter", "state update", "device wait"] = ""
    # A library's own work, which is drawn only if something else needs it.
    bookkeeping = False
    # What ran inside it unseen, as in a scripted module.
    hides: Literal["", "ops", "ops and calls"] = ""
    # The share of the dense FLOPs that it does: more under `vmap`, less with a sparse operand.
    work: Fraction | int | None = 1
    failure: Failure | None = None
    measurement: Measurement | None = None

    # The half-open range of the numbers that autograd gave to its nodes during the op.
    autograd_span = (0, 0)
    # The custom autograd function that it ran in, whose `backward` decides where gradients go.
    function: FunctionScope | None = None
    detached = False
    # Why gradients stop at a detached step, where the op's name does not say it.
    detached_because = ""
    # For each output of several: the inputs that it does not depend on.
    unrelated_inputs: tuple[frozenset[Source], ...] = ()

    def __init__(self, kind: str, op: str, call: int | None, site: Site | None = None) -> None:
        self.kind = kind
        self.op = op
        self.call = call
        self.site = site
        self.links: list[Link] = []
        self.input_shapes: list[tuple[Any, ...]] = []
        self.arguments: list[Any] = []
        # Each place of the call: a tensor's links, a parameter's name, or a keyword or a mark.
        self.operands: list[tuple[Link, ...] | str] = []
        self.outputs: list[Spec] = []

    @property
    def recomputed(self) -> bool:
        """Whether it ran in a reentrant checkpoint, where the ordinary rules of autograd hold."""
        return self.function is not None and self.function.recomputed


WITHOUT_GRADIENTS = "run without gradients"
"""The `detached_because` of a step that ran under `no_grad()`."""
