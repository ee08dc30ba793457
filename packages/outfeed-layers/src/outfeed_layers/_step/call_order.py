"""Finds the order in which the user's code calls a shared layer.

A functional model runs its graph by depth, so the call that was written second may come first.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import keras

from outfeed_layers._backends import tensors
from outfeed_layers._compat import keras_graphs, keras_layers
from outfeed_layers._compat.overrides import overridden
from outfeed_layers._step.recorder import current_recorder


class CallOrder:
    """Follows the graphs that call some layer more than once."""

    def __init__(self, models: Sequence[Any]) -> None:
        self._graphs: list[tuple[Any, list[Any]]] = []
        for layer in (each for model in models for each in keras_layers.all_layers(model)):
            if keras_graphs.graph_of(layer) is layer:
                nodes = keras_graphs.nodes_as_written(layer)
                if _shares_a_layer(nodes):
                    self._graphs.append((layer, nodes))

    @contextmanager
    def followed(self) -> Iterator[None]:
        with ExitStack() as stack:
            for graph, nodes in self._graphs:
                run = _in_new_level(getattr(graph, keras_graphs.RUN_METHOD))
                stack.enter_context(overridden(graph, keras_graphs.RUN_METHOD, run))
                for place, node in enumerate(nodes):
                    # Keras fills in a node's arguments just before it calls the node's layer.
                    fill_in = _at_place(node.arguments.fill_in, place)
                    stack.enter_context(overridden(node.arguments, "fill_in", fill_in))
            yield


def _shares_a_layer(nodes: list[Any]) -> bool:
    layers = (node.operation for node in nodes if isinstance(node.operation, keras.Layer))
    calls = Counter(id(inner) for layer in layers for inner in keras_layers.all_layers(layer))
    return max(calls.values(), default=0) > 1


def _in_new_level(run: Callable[..., Any]) -> Callable[..., Any]:
    def followed(*args: Any, **kwargs: Any) -> Any:
        _enter()
        try:
            return run(*args, **kwargs)
        finally:
            _leave()

    return followed


def _at_place(fill_in: Callable[..., Any], place: int) -> Callable[..., Any]:
    def followed(*args: Any) -> Any:
        _move(place)
        return fill_in(*args)

    return followed


@tensors.uncompiled
def _enter() -> None:
    if recorder := current_recorder():
        recorder.position += [next(recorder.clock), 0]


@tensors.uncompiled
def _move(place: int) -> None:
    if (recorder := current_recorder()) and recorder.position:
        recorder.position[-1] = place


@tensors.uncompiled
def _leave() -> None:
    if recorder := current_recorder():
        del recorder.position[-2:]
