"""Names a model's layers, and chooses among them by filters."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import keras

from outfeed_layers._compat import keras_2, keras_layers
from outfeed_layers._errors import OutfeedError, listing

Filter: TypeAlias = (
    str | re.Pattern[str] | keras.Layer | type[keras.Layer] | Callable[[keras.Layer], bool]
)
Filters: TypeAlias = Filter | Iterable[Filter] | None

# They run their inner layers in a loop, which no tensor can leave once it is compiled.
LOOPS = (keras.layers.RNN, keras.layers.TimeDistributed)


@dataclass(eq=False)
class NamedLayer:
    """A layer in a model, and the `key` under which it is recorded."""

    layer: Any
    path: str
    parent: Any
    loop: "NamedLayer | None"  # Set if the model uses the layer only inside this loop.
    key: str = ""

    def matches(self, wanted: Filter) -> bool:
        if isinstance(wanted, str):
            return wanted in (self.path if "/" in wanted else self.layer.name)
        if isinstance(wanted, re.Pattern):
            return bool(wanted.search(self.path if "/" in wanted.pattern else self.layer.name))
        if isinstance(wanted, keras.Layer):
            return self.layer is wanted
        if isinstance(wanted, type):
            return isinstance(self.layer, wanted)
        return bool(wanted(self.layer))


@dataclass
class Selection:
    everything: list[NamedLayer]
    chosen: list[NamedLayer]
    in_loops: list[NamedLayer]  # They match too, but cannot be recorded.


def check_model(model: object) -> None:
    if keras_2.is_keras_2(model):
        raise OutfeedError(keras_2.MESSAGE)
    if not isinstance(model, keras.Layer):
        raise TypeError(f"`model` must be a Keras model, not {model!r}.")


def check_layer_filters(filters: Any) -> tuple[Filter, ...] | None:
    if filters is None:
        return None
    single = isinstance(filters, str | keras.Layer) or not isinstance(filters, Iterable)
    checked = (filters,) if single else tuple(filters)
    if not all(isinstance(each, str | re.Pattern) or callable(each) for each in checked):
        raise OutfeedError(
            "`filters` must be parts of names, compiled patterns, layers, layer classes or "
            f"functions of a layer, as in ['conv', keras.layers.Dense], or None, not {filters!r}."
        )
    return checked


def select(model: Any, filters: tuple[Filter, ...] | None) -> Selection:
    """The layers to tap. Every filter has to match one."""
    seen = {id(model)}
    reachable = list(_walk(model, "", None, seen))
    looped = [
        inner
        for loop in reachable
        if isinstance(loop.layer, LOOPS)
        for inner in _walk(loop.layer, f"{loop.path}/", loop, seen)
    ]
    _assign_keys([*reachable, *looped])
    if not reachable:
        raise OutfeedError(f"{model.name!r} has no layers to tap.{_unbuilt_hint(model)}")
    for wanted in filters or ():
        if not any(named.matches(wanted) for named in reachable):
            raise OutfeedError(_no_match(model, wanted, reachable, looped))

    def matching(layers: list[NamedLayer]) -> list[NamedLayer]:
        return [each for each in layers if filters is None or any(map(each.matches, filters))]

    return Selection([*reachable, *looped], matching(reachable), matching(looped))


def body_of(loop: Any) -> Any:
    """An RNN's cell or a `TimeDistributed`'s layer, whose outputs the loop returns."""
    if isinstance(loop, keras.layers.RNN):
        return loop.cell
    return loop.layer if isinstance(loop, keras.layers.TimeDistributed) else None


def describe(wanted: Filter) -> str:
    if isinstance(wanted, keras.Layer):
        return f"<layer {wanted.name}>"
    return str(getattr(wanted, "__name__", repr(wanted)))


def _walk(
    parent: Any, prefix: str, loop: NamedLayer | None, seen: set[int]
) -> Iterator[NamedLayer]:
    for layer in keras_layers.sublayers(parent):
        if id(layer) in seen or isinstance(layer, keras.layers.InputLayer):
            continue
        seen.add(id(layer))
        yield (named := NamedLayer(layer, prefix + layer.name, parent, loop))
        if loop or not isinstance(layer, LOOPS):
            yield from _walk(layer, f"{named.path}/", loop, seen)


def _assign_keys(layers: list[NamedLayer]) -> None:
    """A layer's name, or its path if the name is ambiguous, numbered if the path is too."""
    names = Counter(named.layer.name for named in layers if named.loop is None)
    paths: Counter[str] = Counter()
    for named in layers:
        paths[named.path] += 1
        unique = named.loop is None and names[named.layer.name] == 1
        named.key = named.layer.name if unique else named.path
        if paths[named.path] > 1:
            named.key += f"@{paths[named.path]}"


def _no_match(
    model: Any, wanted: Filter, reachable: list[NamedLayer], looped: list[NamedLayer]
) -> str:
    for named in looped:
        if named.loop is not None and named.matches(wanted):
            return (
                f"The filter {describe(wanted)} matches only {named.path!r}, which runs in the "
                f"loop of {named.loop.key!r}, and values cannot leave a compiled loop. Tap "
                f"{named.loop.key!r} itself (for an RNN, with `return_sequences=True`)."
            )
    return (
        f"The filter {describe(wanted)} matches no layer of {model.name!r}. "
        f"Its layers are: {listing(named.key for named in reachable)}.{_unbuilt_hint(model)}"
    )


def _unbuilt_hint(model: Any) -> str:
    if model.built:
        return ""
    return " The model is not built yet; if it creates layers in `build`, call it once first."
