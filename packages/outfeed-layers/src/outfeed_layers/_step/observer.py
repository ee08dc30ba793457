"""What one tap records of the layers that it has chosen."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import keras

from outfeed_layers._backends import tensors
from outfeed_layers._backends.interface import TraceKey
from outfeed_layers._compat import keras_layers
from outfeed_layers._compat.overrides import overridden
from outfeed_layers._errors import OutfeedError, Unrecordable, listing
from outfeed_layers._queue.state import QueueState
from outfeed_layers._record import Phase
from outfeed_layers._step import attention, layer_hook
from outfeed_layers._step.names import named_leaves, with_leaves
from outfeed_layers._step.recorder import Recorder, StepObserver, Wanted
from outfeed_layers._step.selection import LOOPS, Filter, NamedLayer, body_of, describe, select
from outfeed_layers._step.trace_keys import TraceKeys
from outfeed_layers._step.unseen import Unseen

_BATCH_NAMES = {"x", "y", "sample_weight", "y_pred"}
_ONLY_TENSORS = "Only tensors can be recorded, alone or in lists, tuples and dicts."


class Observer(StepObserver):
    """The layer hooks call `before`, `around` and `after`; the recorder tells it of steps."""

    caller = "`tap`"  # How messages name what the user called.

    def __init__(
        self, model: Any, queue: QueueState, filters: tuple[Filter, ...] | None, wanted: Wanted
    ) -> None:
        self.queue = queue
        self.wanted = wanted
        self.layers: dict[int, NamedLayer] = {}
        self._model = model
        self._filters = filters
        self._complete = False
        self._ran: set[int] = set()
        self._keys = TraceKeys(model)
        self._unseen = Unseen(model, queue, wanted)
        # By phase, the names that an eager step computed in a compiled function.
        # Later steps reuse that function's trace, and so do not see those calls again.
        self._in_functions: dict[Phase, set[str]] = {}
        self._hooked: list[Any] = []
        self._traces_running = 0
        self._weights_seen = False
        self._select()

    def takes(self, named: NamedLayer) -> bool:
        """Whether to record a layer that the filters match."""
        return True

    def moves_channels(self, layer: Any) -> bool:
        """Whether to record the layer's output with its second axis last."""
        return False

    def refuse(self, error: str, what: str) -> None:
        """Raise `error`, since something that was asked for cannot be recorded.

        A subclass that must not stop the training reports `what` as left out instead.
        """
        raise OutfeedError(error) from None

    def leave_out(self, what: str, *, warn: bool = True) -> None:
        self.queue.diagnostics.leave_out(f"{self.caller} leaves out {what}", warn=warn)

    def hook(self) -> None:
        if self._model.built and not self._complete:
            self._select()
        self._hooked = [self._model, *(named.layer for named in self._watched)]
        for layer in self._hooked:
            layer_hook.hook(layer, self)

    def unhook(self) -> None:
        while self._hooked:
            layer_hook.unhook(self._hooked.pop(), self)

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """Hook the layers for one trace. Replicas' traces overlap, so the last one unhooks."""
        self._traces_running += 1
        try:
            self.hook()
            yield
        finally:
            self._traces_running -= 1
            if not self._traces_running:
                self.unhook()

    def watching_outside(self) -> AbstractContextManager[None]:
        """A context that notices what the tap loses outside the recorded steps."""
        return self._unseen.watching(self._keys.get("outside", self.layers))

    def during_steps(self) -> AbstractContextManager[None]:
        return self._unseen.during_steps()

    def note_call(self, recorder: Recorder | None) -> None:
        """A hooked layer is called, whether the call is recorded or not."""
        is_known = recorder is not None and self.queue in recorder.known
        if not is_known and tensors.tracing():
            self._keys.note_call("outside")
        if self.on_demand or keras_layers.in_symbolic_scope():
            return
        if recorder is None:
            self._unseen.note_call()
        elif not is_known and recorder.phase in self.queue.options.phases:
            self.queue.diagnostics.note_gap(
                f"Layers of {self._model.name!r} ran in a step that is recorded for other models "
                "only, so the tap did not record them. Name this model in `@recorded(...)` too, or "
                "make it an attribute of the model that runs."
            )

    def before(self, layer: Any) -> None:
        """Find the layers that an unbuilt model has created by its first real call."""
        if layer is self._model and not self._complete:
            self._select()
            self._complete = True
            self.hook()

    def around(self, layer: Any, args: Any, recorder: Recorder, stack: ExitStack) -> None:
        """Prepare for the layer's computation. `stack` is closed when that has ended."""
        if layer is self._model and self.wanted.batch and recorder.batch is None:
            self.record("x", args[0] if len(args) == 1 else args, recorder, gradient=False)
        if isinstance(layer, LOOPS):
            inside = [each for each in self._in_loops if each.loop and each.loop.layer is layer]
            self._skip_loop(layer, inside)
        elif recorder.loops:
            return
        if (named := self._attention.get(id(layer))) is not None:
            compute = getattr(layer, keras_layers.ATTENTION_METHOD)
            attend = functools.partial(self._attend, layer, named, compute, recorder)
            stack.enter_context(overridden(layer, keras_layers.ATTENTION_METHOD, attend))
        if self.wanted.pre_activations and id(layer) in self.layers and _has_activation(layer):
            name = f"{self.layers[id(layer)].key}/pre_activation"
            activation = layer.activation

            def activate(sums: Any) -> Any:
                return activation(self.record(name, sums, recorder))

            stack.enter_context(overridden(layer, "activation", activate))

    def after(self, layer: Any, inputs: Any, outputs: Any, recorder: Recorder) -> Any:
        """Record a layer's outputs, and return what the model should go on with."""
        if layer is self._model:
            recorder.end_forward()
        if layer is self._model and self.wanted.batch:
            return self.record("y_pred", outputs, recorder, gradient=False)
        if (named := self.layers.get(id(layer))) is None:
            return outputs
        if recorder.loops:
            self._skip_loop(recorder.loops[0], [named], is_shared=True)
            return outputs
        self._ran.add(id(layer))
        leaves = [leaf for _, leaf in named_leaves("", outputs)]
        if leaves and not any(map(keras.ops.is_tensor, leaves)):
            reason = Unrecordable(f"is of type {type(leaves[0]).__name__}. {_ONLY_TENSORS}")
            self._skip_output(named.key, reason, recorder)
            return outputs
        move_channels = self.moves_channels(layer)
        return self.record(named.key, outputs, recorder, move_channels=move_channels, inputs=inputs)

    @tensors.uncompiled
    def record(
        self,
        name: str,
        value: Any,
        recorder: Recorder,
        *,
        gradient: bool = True,
        move_channels: bool = False,
        inputs: Any = None,
    ) -> Any:
        """Record the tensors in a nest, and return what the model should go on with."""
        recorder.sent.add(self.queue)
        gradient &= self.wanted.gradients and recorder.differentiates
        # A tensor that is returned twice, like a GRU's output and state, has two gradients.
        named = list(named_leaves(name, value))
        leaves = []
        for index, (leaf_name, leaf) in enumerate(named):
            siblings = [other for _, other in named[:index] + named[index + 1 :]]
            others = None if inputs is None else (inputs, siblings)
            leaves.append(
                self._record_tensor(leaf_name, leaf, others, recorder, gradient, move_channels)
            )
        return with_leaves(value, iter(leaves)) if gradient else value

    def retracing_key(self, recorder: Recorder) -> TraceKey | None:
        if self.on_demand:
            return None
        if recorder.is_traced:
            return TraceKey()
        if recorder.is_stock_step and not any(map(_has_own_code, recorder.models)):
            return None
        return self._keys.get(recorder.phase, self.layers)

    def begin_step(self, recorder: Recorder) -> None:
        for name, leaf in named_leaves("", recorder.batch) if self.wanted.batch else ():
            recorder.sent.add(self.queue)
            try:
                recorder.add(self.queue, name, leaf)
            except Unrecordable as reason:
                self.leave_out(f"{name!r}, which {reason}")

    def end_step(self, recorder: Recorder) -> None:
        # A shared layer's other calls would get the numbers of those that were left out.
        left_out = {name for queue, name in recorder.left_out if queue is self.queue}
        recorder.discard(self.queue, left_out | self._in_functions.get(recorder.phase, set()))
        if recorder.phase == "train" and not recorder.is_stock_step:
            self.queue.diagnostics.saw_own_step = True
        if (
            self.wanted.batch
            and recorder.phase == "train"
            and not (recorder.batch or recorder.holds(self.queue, "y"))
        ):
            self.queue.diagnostics.leave_out(
                "`tap` does not know the labels of a step of your own, so it records no 'y'. Call "
                "`queue.enqueue({'y': y})` in the step."
            )
        if recorder.phase != "call" and (message := self.idle_filter(f"{recorder.phase} step")):
            self.queue.diagnostics.warn_once(message)

    def idle_filter(self, step: str) -> str | None:
        """A message on the first filter whose layers have not been called, if there is one."""
        if len(self._ran) == len(self.layers):
            return None
        for wanted in self._filters or ():
            matched = [named for named in self.layers.values() if named.matches(wanted)]
            if not any(id(named.layer) in self._ran for named in matched):
                return (
                    f"The filter {describe(wanted)} matches {listing(n.key for n in matched)}, "
                    f"which the {step} does not call, so it records nothing."
                )
        return None

    def weight_name(self, variable: Any) -> str | None:
        """`<layer>/<weight>` for a weight of a tapped layer."""
        name = self.weight_names.get(id(variable))
        self._weights_seen |= name is not None
        return name[1] if name else None

    def report_gaps(self) -> None:
        """When the tap ends, report what was asked for and never recorded."""
        queue = self.queue
        wanted = self.wanted
        if not queue.diagnostics.received:
            return
        if (wanted.gradients or wanted.weights) and not queue.schedule.steps("train"):
            queue.diagnostics.leave_out(
                f"{self.caller} recorded no gradients, because no training step ran. They come "
                "from `fit`, `train_on_batch` and a step of your own under `@recorded(model)`. For "
                "one look without training, use `probe`."
            )
        elif wanted.weights and not self._weights_seen:
            message = (
                f"{self.caller} recorded no weights, because no Keras optimizer was given a weight "
                "of the tapped layers."
            )
            queue.diagnostics.leave_out(message)
            if any(named.layer.trainable_weights for named in self.layers.values()):
                queue.diagnostics.note_gap(message)
        if idle_filter := self.idle_filter("model"):
            queue.diagnostics.note_gap(idle_filter, warn=False)
        idle = [
            named.key
            for named in self.layers.values()
            if id(named.layer) not in self._ran
            and (named.layer.weights or isinstance(named.parent, keras.Model))
            and not any(id(inner) in self._ran for inner in keras_layers.all_layers(named.layer))
        ]
        if idle and self._filters is None:
            queue.diagnostics.leave_out(
                f"{self.caller} recorded nothing of {listing(idle)}, which no recorded step called."
            )

    def _record_tensor(
        self,
        name: str,
        tensor: Any,
        others: Any,
        recorder: Recorder,
        gradient: bool,
        move_channels: bool,
    ) -> Any:
        if not keras.ops.is_tensor(tensor):
            self.leave_out(f"{name!r}, which is of type {type(tensor).__name__}. {_ONLY_TENSORS}")
            return tensor
        probed = gradient and tensors.differentiable(tensor)
        if tensors.recomputing():
            return recorder.probe_again(self.queue, tensor) if probed else tensor
        try:
            move = move_channels and len(tensor.shape) > 2
            name = recorder.add(
                self.queue, name, keras.ops.moveaxis(tensor, 1, -1) if move else tensor
            )
            return recorder.probe(self.queue, name, tensor, others=others) if probed else tensor
        except Unrecordable as reason:
            self._skip_output(name, reason, recorder)
            return tensor

    def _attend(
        self,
        layer: Any,
        named: NamedLayer,
        compute: Any,
        recorder: Recorder,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Any, Any]:
        output, scores = compute(*args, **kwargs)
        if scores is None:  # The fused path, which has not called the softmax layer.
            inputs = keras_layers.attention_inputs(layer, args, kwargs)
            output = self._record_map(named, inputs, output, recorder)
        return output, scores

    @tensors.uncompiled
    def _record_map(
        self,
        named: NamedLayer,
        inputs: keras_layers.AttentionInputs,
        output: Any,
        recorder: Recorder,
    ) -> Any:
        probed = self.wanted.gradients and recorder.differentiates
        if tensors.recomputing():
            return recorder.probe_again(self.queue, output) if probed else output
        self._ran.add(id(named.layer))
        recorder.sent.add(self.queue)
        try:
            query, key, value = map(recorder.detach, inputs[:3])
            weights = recorder.detach(
                attention.attention_map(inputs._replace(query=query, key=key))
            )
            name = recorder.add(self.queue, named.key, weights)
            derived = weights, functools.partial(attention.map_gradient, value)
            return recorder.probe(self.queue, name, output, derived) if probed else output
        except Unrecordable as reason:
            self._skip_output(named.key, reason, recorder)
            return output

    def _skip_output(self, name: str, reason: Unrecordable, recorder: Recorder) -> None:
        """An output that cannot be recorded is an error if a filter chose its layer."""
        what = f"{name!r}, which {reason}"
        is_in_function = tensors.tracing() and not recorder.is_traced
        if is_in_function:
            self._keys.note_call(recorder.phase)
        if self.wanted.batch and name.partition("/")[0] in _BATCH_NAMES:
            self.leave_out(what)
        elif self._filters is None:
            recorder.left_out.add((self.queue, name))
            if is_in_function:
                self._in_functions.setdefault(recorder.phase, set()).add(name)
            self.leave_out(what)
        else:
            self.refuse(f"The output of {name!r} {reason}", what)

    def _skip_loop(self, loop: Any, inside: list[NamedLayer], *, is_shared: bool = False) -> None:
        """Leave out the chosen layers that run in a loop.

        If one `is_shared` with the outside, its record from there could pass for the loop's calls.
        That is an error, unless the loop has a record of its own.
        """
        is_recorded = self._filters is None or id(loop) in self.layers
        has_other_outputs = not all(self._is_recorded_with(loop, named) for named in inside)
        if is_recorded and has_other_outputs:
            inside = [named for named in inside if not self._is_recorded_with(loop, named)]
        if not inside:
            return
        what = (
            f"{listing(named.key for named in inside)} in the loop of {loop.name!r}, because "
            "values cannot leave a compiled loop."
        )
        remedy = f"Add {loop.name!r} to `filters` to record its output, or narrow the filter."
        if is_recorded:
            self.leave_out(
                f"{what} It records the output of {loop.name!r}.", warn=has_other_outputs
            )
        elif is_shared:
            self.refuse(f"{self.caller} cannot record {what} {remedy}", what)
        else:
            self.leave_out(f"{what} {remedy}")

    def _is_recorded_with(self, loop: Any, named: NamedLayer) -> bool:
        """Whether the layer is the body of a loop, so that the loop's output stands for its own."""
        is_distributed = isinstance(loop, keras.layers.TimeDistributed)
        if is_distributed and self.wanted.pre_activations and _has_activation(named.layer):
            return False
        return named.layer is body_of(loop) or named.layer is body_of(named.parent)

    def _select(self) -> None:
        self._complete = self._model.built
        selection = select(self._model, self._filters)
        self._in_loops = selection.in_loops
        chosen = [named for named in selection.chosen if self.takes(named)]
        _check_names({named.key for named in chosen}, self.wanted)
        self.layers = {id(named.layer): named for named in chosen}
        self._attention = {
            id(named.parent): named
            for named in chosen
            if keras_layers.attention_softmax(named.parent) is named.layer
        }
        self._watched = [
            named
            for named in selection.everything
            if id(named.layer) in self.layers
            or id(named.layer) in self._attention
            or (named.loop is None and isinstance(named.layer, LOOPS))
        ]
        vars(self).pop("weight_names", None)

    @functools.cached_property
    def weight_names(self) -> dict[int, tuple[str, str]]:
        """By the id of each weight: the innermost tapped layer that holds it, and its name."""
        names = {}
        if self._filters is None:
            names = {id(v): (self._model.name, path) for path, v in _weights_by_path(self._model)}
        for named in self.layers.values():  # Outer layers come first.
            for path, variable in _weights_by_path(named.layer):
                names[id(variable)] = (named.key, f"{named.key}/{path}")
        return names


def _weights_by_path(layer: Any) -> Iterator[tuple[str, Any]]:
    inner = [
        (f"{each.name}/{path}", variable)
        for each in keras_layers.sublayers(layer)
        for path, variable in _weights_by_path(each)
    ]
    theirs = {id(variable) for _, variable in inner}
    yield from (
        (variable.name, variable) for variable in layer.weights if id(variable) not in theirs
    )
    yield from inner


def _check_names(keys: set[str], wanted: Wanted) -> None:
    if wanted.gradients and (clashes := sorted(keys & {f"{key}_grad" for key in keys})):
        raise OutfeedError(
            f"{listing(clashes)} would name both a layer's output and another layer's "
            "gradient. Rename that layer, or tap only one of the two."
        )
    if wanted.batch and (clashes := sorted(keys & _BATCH_NAMES)):
        raise OutfeedError(
            f"{listing(clashes)} would name both a layer's output and a part of the batch. "
            "Rename that layer, or leave it out with `filters`."
        )


def _has_activation(layer: Any) -> bool:
    activation = None if isinstance(layer, LOOPS) else getattr(layer, "activation", None)
    return callable(activation) and activation is not keras.activations.linear


def _has_own_code(model: Any) -> bool:
    """Whether the model may run the user's code. Keras's own layers compile no function."""
    return any(
        isinstance(layer, keras.layers.Lambda) or not type(layer).__module__.startswith("keras.")
        for layer in keras_layers.all_layers(model)
    )
