"""Layers that pass their input through and record it."""

from typing import Any, Self

import keras

from outfeed_layers._compat import keras_layers
from outfeed_layers._graphcore.queue_config import new_member, queue_from_config, queue_to_config
from outfeed_layers._queue.options import check_flag
from outfeed_layers._queues import MaybeOutfeedQueue, OutfeedQueue, check_queue
from outfeed_layers._step import feed


class _PassThrough(keras.layers.Layer):  # type: ignore[misc]
    """Leaves its input as it is: the same tensor, with its dtype and its mask."""

    _queue_argument: str

    def __init__(self, queue: OutfeedQueue, **kwargs: Any) -> None:
        # Under a mixed policy, casting would turn a float32 value of 1e5 into inf.
        super().__init__(**{**kwargs, "autocast": False})
        self.supports_masking = True
        keras_layers.never_rematerialise(self)
        self.outfeed_queue = queue
        self._member = new_member()
        if queue._state.accepts(self.name):
            queue._state.diagnostics.expecting = True

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def compute_output_spec(self, inputs: Any) -> Any:
        return keras.tree.map_structure(_same_spec, inputs)

    def get_config(self) -> dict[str, Any]:
        queue = queue_to_config(self.outfeed_queue, self._member)
        return {**super().get_config(), self._queue_argument: queue}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        queue = queue_from_config(config[cls._queue_argument])
        arguments: dict[str, Any] = {**config, cls._queue_argument: queue}
        return cls(**arguments)


class Outfeed(_PassThrough):
    """Passes its input through and records `{layer name: input}`.

    The input keeps its dtype and its mask. The layer has no weights, and is saved with the model.

    Args:
        outfeed_queue: Where the values go.
        **kwargs: The arguments of `keras.Layer`, such as `name`.

    Attributes:
        outfeed_queue: The queue, in a loaded model too.

    Examples:
        >>> import keras
        >>> from outfeed_layers import Outfeed, OutfeedQueue
        >>> queue = OutfeedQueue()
        >>> model = keras.Sequential([keras.layers.Dense(3), Outfeed(queue, name="hidden")])
        >>> _ = model.predict(keras.ops.ones((5, 2)), batch_size=4, verbose=0)
        >>> [values.shape for values in queue.dequeue()["hidden"]]
        [(4, 3), (1, 3)]
    """

    _queue_argument = "outfeed_queue"

    def __init__(self, outfeed_queue: OutfeedQueue, **kwargs: Any) -> None:
        check_queue("outfeed_queue", outfeed_queue)
        super().__init__(outfeed_queue, **kwargs)

    def call(self, inputs: Any) -> Any:
        self.outfeed_queue.enqueue({self.name: inputs})
        return inputs


class MaybeOutfeed(_PassThrough):
    """Passes its input through, and stages it if the layer's name passes the queue's filters.

    Several of these layers share one `MaybeOutfeedQueue`. A step that stages values and has no
    final layer is an error.

    Args:
        maybe_outfeed_queue: Where the values go.
        final_outfeed: Whether this layer enqueues what all of them staged.
        **kwargs: The arguments of `keras.Layer`, such as `name`.

    Attributes:
        outfeed_queue: The queue, in a loaded model too.
    """

    _queue_argument = "maybe_outfeed_queue"

    def __init__(
        self, maybe_outfeed_queue: MaybeOutfeedQueue, final_outfeed: bool = True, **kwargs: Any
    ) -> None:
        check_queue("maybe_outfeed_queue", maybe_outfeed_queue, MaybeOutfeedQueue)
        super().__init__(maybe_outfeed_queue, **kwargs)
        self.final_outfeed = check_flag("final_outfeed", final_outfeed)

    def call(self, inputs: Any) -> Any:
        feed.stage(self.outfeed_queue._state, self.name, inputs)
        if self.final_outfeed:
            feed.send(self.outfeed_queue._state)
        return inputs

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "final_outfeed": self.final_outfeed}


def _same_spec(tensor: Any) -> Any:
    if not isinstance(tensor, keras.KerasTensor):
        return tensor
    return keras.KerasTensor(tensor.shape, tensor.dtype, sparse=tensor.sparse, ragged=tensor.ragged)


keras.saving.register_keras_serializable("outfeed_layers")(Outfeed)
keras.saving.register_keras_serializable("outfeed_layers")(MaybeOutfeed)
