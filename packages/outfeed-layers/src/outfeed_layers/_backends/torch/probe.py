"""The gradient probe on PyTorch, where later code may change a layer's output in place.

The output's memory may have other names too, such as the layer's input or an attribute that the
layer has set. The probe never changes what training computes, and never reports a wrong gradient.
"""

import functools
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

import keras
import torch

from outfeed_layers._backends.interface import Guard, Report
from outfeed_layers._compat import keras_layers, torch_autograd

_LEADS_TO = "outfeed_leads_to"  # Marks a node of the graph, so that later searches end there.


def probe(tensor: Any, anchor: Any, report: Report, guard: Guard | None = None) -> Any:
    if not torch.is_grad_enabled():
        return tensor
    has_anchor = anchor is not None and anchor.requires_grad
    if tensor.requires_grad and (not has_anchor or _leads_to(tensor, anchor)):
        # Only through a view does autograd follow work in place from one name to another.
        stand_in = tensor.view_as(tensor)
        _watch_view(stand_in, report, guard)
    elif has_anchor:
        alias: Any = _Alias.apply
        stand_in = alias(tensor, anchor)
        if guard:
            _watch_other_names(tensor, stand_in, anchor, guard)
        _on_gradient(stand_in, report)
    else:
        return tensor
    keras_layers.copy_mask(tensor, stand_in)
    return stand_in


def _leads_to(tensor: torch.Tensor, anchor: torch.Tensor) -> bool:
    """Whether a backward pass that goes only to the anchor comes through the tensor."""
    nodes: deque[Any] = deque([tensor.grad_fn] if tensor.grad_fn else [])
    seen = set(nodes)
    while nodes:
        node = nodes.popleft()
        if getattr(node, "variable", None) is anchor or node.metadata.get(_LEADS_TO) is anchor:
            tensor.grad_fn.metadata[_LEADS_TO] = anchor  # type: ignore[union-attr, index]
            return True
        earlier = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= earlier
        nodes += earlier
    return False


def _watch_view(view: torch.Tensor, report: Report, guard: Guard | None) -> None:
    """Work in place cuts a view out of the graph. The gradient is then read at its owner."""
    owner = torch_autograd.owner_of(view)
    if owner.is_leaf:  # A weight, which only the optimizer changes.
        _on_gradient(view, report)
        return
    is_ambiguous = _has_repeats(view, owner) or bool(guard and _is_shared(view, guard.siblings))
    if guard and not is_ambiguous and _is_shared(view, guard.inputs):
        _watch_returned_input(view, report, guard)
        return
    was_changed = _change_detector(view)
    part_of = _view_taker(view)
    on_unknown_gradient = guard.on_unknown_gradient if guard else None

    def at_view(gradient: torch.Tensor, backward_pass: Hashable) -> None:
        if not was_changed():
            report(gradient, backward_pass)

    def at_owner(gradient: torch.Tensor, backward_pass: Hashable) -> None:
        if not was_changed():
            return
        if is_ambiguous and on_unknown_gradient:
            on_unknown_gradient()
        else:
            report(part_of(gradient), backward_pass)

    _on_gradient(view, at_view)
    _on_gradient(owner, at_owner)


def _watch_returned_input(view: torch.Tensor, report: Report, guard: Guard) -> None:
    """For a layer that returns its input or a view of it, as `Dropout` does in inference.

    The owner's gradient includes the input's other uses, so it is read at the operation in place.
    If the output was also used before that, it is not known which of the two names was changed.
    """
    owner = torch_autograd.owner_of(view)
    edge = owner.grad_fn, owner.output_nr
    was_changed = _change_detector(view)
    part_of = _view_taker(view)
    on_unknown_gradient = guard.on_unknown_gradient
    gradients: list[torch.Tensor] = []  # Of the uses before the change, and of those after it.
    is_change_hooked = False

    def hook_change() -> None:
        nonlocal is_change_hooked
        if not is_change_hooked and (found := _first_change(owner, edge)):
            node, place = found
            node.register_hook(functools.partial(at_change, place))
            is_change_hooked = True

    def at_change(place: int, at_inputs: tuple[Any, ...], at_outputs: Any) -> None:
        if at_inputs[place] is not None:
            gradients.append(part_of(at_inputs[place]))

    def at_owner(_: torch.Tensor, backward_pass: Hashable) -> None:
        if len(gradients) > 1 or (was_changed() and not is_change_hooked):
            gradients.clear()
            on_unknown_gradient()
        elif gradients:
            report(gradients.pop(), backward_pass)

    def at_view(gradient: torch.Tensor, backward_pass: Hashable) -> None:
        if was_changed():
            gradients.append(gradient)
        else:
            report(gradient, backward_pass)

    guard.after_forward.append(hook_change)
    _on_gradient(view, at_view)
    _on_gradient(owner, at_owner)


def _first_change(owner: torch.Tensor, edge: tuple[Any, int]) -> tuple[Any, int] | None:
    """The node of the first operation in place since `edge`, and its input that leads there."""
    node: Any = owner.grad_fn
    while node is not None and node is not edge[0] and node.next_functions:
        if edge in node.next_functions:
            return node, node.next_functions.index(edge)
        node = node.next_functions[0][0]  # An operation in place changes its first argument.
    return None


def _view_taker(view: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    """A function that takes the view's part out of a gradient of its owner."""
    owner = torch_autograd.owner_of(view)
    owner_layout = owner.shape, owner.stride()
    layout = view.shape, view.stride(), view.storage_offset() - owner.storage_offset()
    return lambda whole: whole.new_empty_strided(*owner_layout).copy_(whole).as_strided(*layout)


def _watch_other_names(
    tensor: torch.Tensor, stand_in: torch.Tensor, anchor: torch.Tensor, guard: Guard
) -> None:
    """Behind frozen layers the stand-in joins the graph, and the memory's other names do not.

    Work in place while another name is alive would then give the weights wrong gradients.
    """
    was_changed = _change_detector(tensor)
    is_shared = _is_shared(tensor, [guard.inputs, guard.siblings])
    on_harm = guard.on_harm
    changed_when_freed: list[bool] = []
    owner = weakref.ref(
        torch_autograd.owner_of(tensor), lambda _: changed_when_freed.append(was_changed())
    )

    def check(*_: Any) -> None:
        has_other_name = is_shared or owner() is not None
        if (has_other_name and was_changed()) or any(changed_when_freed):
            on_harm()

    _on_gradient(stand_in, check)
    # The loss may read the other name alone.
    handle = anchor.register_hook(check)
    guard.until_step_ends.callback(handle.remove)
    guard.until_step_ends.callback(check)


def _on_gradient(tensor: Any, report: Report) -> None:
    """Hook the tensor's node. A hook on the tensor could fire at its node before work in place."""
    tensor.grad_fn.register_prehook(functools.partial(_report, report, tensor.output_nr))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _report(report: Report, place: int, gradients: tuple[torch.Tensor | None, ...]) -> None:
    if gradients[place] is not None:
        report(gradients[place], torch_autograd.backward_pass())


def _change_detector(tensor: torch.Tensor) -> Callable[[], bool]:
    memory = tensor.detach()
    changes = torch_autograd.changes_in_place(memory)
    return lambda: torch_autograd.changes_in_place(memory) != changes


def _is_shared(tensor: torch.Tensor, nest: Any) -> bool:
    others = keras.tree.flatten(nest)
    address = _address(tensor) if others else None
    return bool(address) and any(_address(other) == address for other in others)


def _has_repeats(view: torch.Tensor, owner: torch.Tensor) -> bool:
    """An expanded tensor shows one value in several places, each with a gradient of its own."""
    axes = zip(view.shape, view.stride(), strict=True)
    return view.numel() > owner.numel() or any(size > 1 and not stride for size, stride in axes)


def _address(value: Any) -> int | None:
    if type(value) is not torch.Tensor or value.layout != torch.strided:
        return None
    return None if torch_autograd.is_transformed(value) else value.untyped_storage().data_ptr()


class _Alias(torch.autograd.Function):
    """The same memory under a node of its own, which keeps its hook under work in place."""

    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        return value.detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None
