"""`Outfeed` and `MaybeOutfeed`, and queues fed from a model's own code."""

import keras
import pytest
from keras import layers

from outfeed_layers import (
    MaybeOutfeed,
    MaybeOutfeedQueue,
    Outfeed,
    OutfeedCallback,
    OutfeedError,
    OutfeedMode,
    OutfeedQueue,
    OutfeedWarning,
    QueueFullError,
)

from .support import (
    BACKEND,
    WEIGHTS,
    X,
    all_close,
    classifier,
    close,
    compiling_backends,
    fit,
    forward,
    one_backend,
    replay,
)


def staged_model(queue, final=True):
    return classifier(
        MaybeOutfeed(queue, final_outfeed=False, name="early_a"),
        MaybeOutfeed(queue, final_outfeed=False, name="early_b"),
        MaybeOutfeed(queue, final_outfeed=final, name="late"),
    )


def test_building_records_nothing_but_promises_records():
    queue = OutfeedQueue()
    assert not queue.enqueued
    model = classifier(Outfeed(queue))
    model.compute_output_spec(keras.KerasTensor((2, 5)))
    assert queue.enqueued
    assert len(model.weights) == len(WEIGHTS)
    with pytest.raises(OutfeedError, match="No step has run"):
        queue.dequeue()


def test_a_direct_call_passes_the_same_tensors_through():
    queue, pair = OutfeedQueue(), [keras.ops.ones(2), keras.ops.zeros(3)]
    outputs = Outfeed(queue, name="pair")(pair)
    assert list(map(id, outputs)) == list(map(id, pair))
    (record,) = queue
    assert record.phase == "call"
    assert {name: len(value) for name, value in record.items()} == {"pair/0": 2, "pair/1": 3}


@one_backend
def test_last_mode_keeps_the_newest_step():
    queue = OutfeedQueue(OutfeedMode.LAST)
    fit(classifier(Outfeed(queue, name="fed")))
    assert queue.dropped == 0
    all_close(queue.dequeue()["fed"], [replay()[0][-1]["hidden"]])


@pytest.mark.parametrize(
    ("filters", "kept"),
    [(None, ["early_a", "early_b", "late"]), (["early"], ["early_a", "early_b"])],
)
@one_backend
def test_layers_that_share_a_queue_send_one_record(filters, kept):
    queue = MaybeOutfeedQueue(filters=filters)
    model = staged_model(queue)
    model.predict(X, batch_size=11, verbose=0)
    model(X)
    records = list(queue)
    assert [(record.phase, list(record)) for record in records] == [
        (phase, kept) for phase in ("predict", "predict", "call")
    ]
    close(records[1]["early_b"], forward(WEIGHTS, X[11:])["hidden"])


@one_backend
def test_empty_filters_switch_the_layers_off():
    queue = MaybeOutfeedQueue(filters=[])
    staged_model(queue).predict_on_batch(X)
    assert not queue.enqueued
    assert queue.maybe_dequeue() is None


@one_backend
def test_a_filter_that_matches_no_layer_lists_them():
    model = staged_model(MaybeOutfeedQueue(filters=["late", "typo"]))
    with pytest.raises(OutfeedError, match=r"filter 'typo'. The names are: 'early_a', 'early_b'"):
        model.predict(X, verbose=0)
    all_close(model.get_weights(), WEIGHTS)


@one_backend
def test_a_missing_final_layer_is_an_error():
    with pytest.raises(OutfeedError, match="final_outfeed=True"):
        staged_model(MaybeOutfeedQueue(), final=False).predict_on_batch(X)


def test_the_queue_must_be_of_the_right_type():
    with pytest.raises(TypeError, match="MaybeOutfeedQueue"):
        MaybeOutfeed(OutfeedQueue())
    with pytest.raises(TypeError, match="`outfeed_queue` must be"):
        Outfeed("name")


def test_a_users_layer_can_hold_a_queue_and_enqueue():
    class Reporting(keras.Layer):
        def __init__(self, queue):
            super().__init__()
            self.queue = queue

        def call(self, x):
            self.queue.enqueue({"peak": keras.ops.max(x), "constant": 7})
            return x

    queue = OutfeedQueue()
    fit(classifier(Reporting(queue), steps_per_execution=2))
    values = queue.dequeue()
    all_close(values["peak"], [step["hidden"].max() for step in replay()[0]])
    assert values["constant"] == [7, 7, 7]


def hidden_queue_model(queue):
    """No attribute of this model leads to the queue."""

    def report(x):
        queue.enqueue({"seen": x})
        return x

    return classifier(layers.Lambda(report))


@compiling_backends
def test_an_unwrapped_step_is_not_silent():
    queue = MaybeOutfeedQueue()
    with pytest.warns(OutfeedWarning, match="OutfeedCallback"):
        hidden_queue_model(queue).predict_on_batch(X)
    for read in (queue.dequeue, queue.maybe_dequeue):
        with pytest.raises(OutfeedError, match=r"add `OutfeedCallback\(queue\)`"):
            read()


def test_the_callback_wraps_the_step():
    queue = OutfeedQueue()
    callback = OutfeedCallback(queue, verbose=False)
    fit(hidden_queue_model(queue), callbacks=[callback])
    assert callback.history["train"]["seen"][0].size == len(X) * 4


@compiling_backends
def test_a_users_own_compiled_function_is_not_silent():
    queue = OutfeedQueue()
    model = classifier(Outfeed(queue))
    if BACKEND == "jax":
        from jax import jit as compiled
    else:
        from tensorflow import function as compiled
    with pytest.warns(OutfeedWarning, match="of your own"):
        close(compiled(lambda x: model(x))(X), forward(WEIGHTS, X)["classes"])
    model.predict_on_batch(X)
    with pytest.raises(OutfeedError, match=r"incomplete.*of your own.*read it again"):
        queue.dequeue()
    assert [record.phase for record in queue] == ["predict"]


def test_a_custom_train_step_is_recorded():
    class Custom(keras.Sequential):
        def train_step(self, *arguments):
            queue.enqueue({"labels": arguments[-1][1]})
            return super().train_step(*arguments)

    queue = OutfeedQueue()
    model = Custom([Outfeed(queue, name="x"), layers.Dense(5)])
    model.compile("sgd", "mse")
    fit(model, X, -X)
    records = list(queue)
    assert [list(record) for record in records] == [["labels", "x"]] * 3
    close(records[2]["labels"], -records[2]["x"])


def test_a_full_queue_stops_fit_and_loses_neither_records_nor_weights():
    queue = OutfeedQueue(max_bytes=3000)
    model = classifier(Outfeed(queue, name="fed"))
    with pytest.raises(QueueFullError, match="max_bytes=3,000"):
        fit(model, epochs=5)
    steps, weights = replay()
    all_close(queue.dequeue()["fed"], [step["hidden"] for step in steps])
    all_close(model.get_weights(), weights)


@one_backend
def test_a_full_queue_drops_the_oldest_and_training_goes_on():
    queue = OutfeedQueue(max_bytes=3000, overflow="drop")
    with pytest.warns(OutfeedWarning, match="dropping its oldest"):
        fit(classifier(Outfeed(queue)), epochs=2)
    assert queue.nbytes <= 3000
    assert (queue.dropped, [record.step for record in queue]) == (4, [4, 5])


def test_other_models_keep_keras_own_functions():
    OutfeedQueue()
    model = classifier()
    model.make_train_function()
    function = model.train_function
    assert function.__module__.startswith("keras.")
    OutfeedQueue()
    model.make_train_function()
    assert model.train_function is function
