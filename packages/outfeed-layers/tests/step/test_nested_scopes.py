"""In RNN cells, loops and rematerialised blocks, records are right or the error is clear."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from outfeed_layers import Outfeed, OutfeedError, OutfeedQueue, OutfeedWarning, probe, tap

from ..support import (
    JIT,
    RATE,
    WEIGHTS,
    X,
    Y,
    all_close,
    classifier,
    close,
    compiling_backends,
    replay,
)

SEQUENCES = X[:6].reshape(2, 3, 5)
CANNOT_LEAVE = "inside a loop, branch, rematerialised block"


class Summing(keras.Layer):
    state_size = 5

    def __init__(self, queue):
        super().__init__()
        self.outfeed = Outfeed(queue, name="sum")

    def build(self, shape):
        pass

    def call(self, x, states):
        total = self.outfeed(x + states[0])
        return total, [total]


class Rematerialised(keras.Layer):
    def __init__(self):
        super().__init__(name="block")
        self.inner = layers.Activation("relu", name="inner")  # No change after "hidden".

    def call(self, x):
        return keras.remat(lambda x: self.inner(x))(x)

    def compute_output_shape(self, shape):
        return shape


def summing_rnn(queue, **options):
    return keras.Sequential([keras.Input((3, 5)), layers.RNN(Summing(queue), **options)])


def test_tapping_everything_takes_an_rnn_as_a_whole():
    recurrent = layers.SimpleRNN(2, return_sequences=True, name="rnn")
    each = layers.TimeDistributed(layers.Dense(1, name="inside"), name="each")
    model = keras.Sequential([keras.Input((3, 5)), recurrent, each])
    model.compile(keras.optimizers.SGD(0.0), lambda y_true, y_pred: ops.sum(y_pred))
    with tap(model, gradients=True) as queue:
        model.train_on_batch(SEQUENCES, SEQUENCES)
    (record,) = queue
    assert list(record) == ["rnn", "each", "each_grad", "rnn_grad"]
    close(record["rnn_grad"], np.broadcast_to(each.get_weights()[0][:, 0], (2, 3, 2)))

    with pytest.raises(OutfeedError, match=r"matches only 'rnn/simple_rnn_cell'.*Tap 'rnn' itself"):
        tap(model, "cell")
    with pytest.raises(OutfeedError, match="Tap 'each' itself"):
        tap(model, "inside")


@pytest.mark.parametrize("loop_first", [False, True])
def test_a_layer_shared_with_a_loop_is_recorded_outside_it(loop_first):
    class Shared(keras.Model):
        def __init__(self):
            super().__init__()
            dense = layers.Dense(2, name="dense")
            parts = [dense, layers.TimeDistributed(dense, name="each")]
            self.parts = parts[::-1] if loop_first else parts

        def call(self, x):
            dense, each = sorted(self.parts, key=lambda layer: layer.name)
            return each(x)[:, 1] + dense(x[:, 0])

    model = Shared()
    model(SEQUENCES)
    refused = pytest.raises(OutfeedError, match="cannot record 'dense' in the loop of 'each'")
    with refused, tap(model, "dense"):
        model.predict_on_batch(SEQUENCES)
    with tap(model, ["dense", "each"]) as queue:
        model.predict_on_batch(SEQUENCES)
    (record,) = queue
    assert list(record) == ["each", "dense"]
    close(record["each"], SEQUENCES @ model.get_weights()[0])
    close(record["dense"], SEQUENCES[:, 0] @ model.get_weights()[0])


def test_layers_deep_in_a_loop_are_named_and_the_others_recorded():
    body = keras.Sequential([layers.Dense(2, name="deep")], name="body")
    each = layers.TimeDistributed(body, name="each")
    model = keras.Sequential([keras.Input((3, 5)), each, layers.Dense(1, name="last")])
    with pytest.warns(OutfeedWarning, match="'each/body/deep' .* Add 'each' to `filters`"):
        assert list(probe(model, SEQUENCES, filters=layers.Dense)) == ["x", "last", "y_pred"]
    with pytest.warns(OutfeedWarning, match="`probe` leaves out 'each/body/deep' in the loop"):
        assert list(probe(model, SEQUENCES)) == ["x", "each", "last", "y_pred"]


class Twice(Rematerialised):
    """Calls its inner layer through a wrapper that it keeps, and then directly."""

    def __init__(self, wrap):
        super().__init__()
        self.wrapped = wrap(lambda x: self.inner(x))

    def call(self, x):
        return self.inner(self.wrapped(x))


@compiling_backends
@pytest.mark.parametrize("look", ["step", "call", "probe"])
@pytest.mark.parametrize("wrap", [keras.remat, JIT], ids=["remat", "jit"])
def test_a_shared_layer_is_not_numbered_without_its_calls_in_an_earlier_trace(wrap, look):
    model = classifier(Twice(wrap), optimizer=keras.optimizers.SGD(0.0))
    run = {"step": lambda: model.train_on_batch(X[:8], Y[:8]), "call": lambda: model(X[:8])}

    def records(filters):
        if look == "probe":
            return [probe(model, X[:8], Y[:8], filters=filters)]
        with tap(model, filters, gradients=look == "step") as queue:
            run[look]()
            run[look]()
        return list(queue)

    model(X[:8])
    run["step"]()
    records("block")  # This makes a trace in which "inner" is not watched.
    taken = []
    for _ in range(2):
        with pytest.warns(OutfeedWarning, match="out 'inner'"):
            taken += records(None)
    for record in taken:
        assert not [name for name in record if "inner" in name]
        close(record["block"], replay()[0][0]["hidden"])
    with pytest.raises(OutfeedError, match=f"'inner' .* {CANNOT_LEAVE}"):
        records("inner")


def test_an_outfeed_in_a_cell_is_refused():
    with pytest.raises(OutfeedError, match=f"'sum' is computed {CANNOT_LEAVE}"):
        summing_rnn(OutfeedQueue()).predict(SEQUENCES, verbose=0)


def test_an_outfeed_in_an_unrolled_cell_records_each_timestep():
    queue = OutfeedQueue()
    summing_rnn(queue, unroll=True).predict(SEQUENCES, verbose=0)
    (record,) = queue
    assert list(record) == ["sum", "sum#2", "sum#3"]
    close(np.stack(list(record.values()), 1), SEQUENCES.cumsum(1))


def test_an_outfeed_in_a_vectorized_map_is_refused():
    class Mapped(keras.Model):
        def __init__(self):
            super().__init__()
            self.outfeed = Outfeed(OutfeedQueue(), name="row")

        def call(self, x):
            return ops.vectorized_map(self.outfeed, x)

    with pytest.raises(OutfeedError, match=f"'row' is computed {CANNOT_LEAVE}"):
        Mapped().predict(X, verbose=0)


@pytest.mark.quick
def test_layers_of_a_remat_scope_are_recorded_once():
    fed = OutfeedQueue()
    with keras.RematScope(mode="full"):
        extra = [layers.ReLU(name="again"), Outfeed(fed, name="fed")]
    model = classifier(*extra)
    with tap(model, "again", gradients=True) as queue:
        model.train_on_batch(X[:8], Y[:8])
    expected = replay()[0][0]
    (record,), (from_layer,) = queue, fed
    all_close(record.values(), [expected["hidden"], expected["hidden_grad"]])
    all_close(from_layer.values(), [expected["hidden"]])


@compiling_backends
def test_a_layer_in_a_rematerialised_block_is_refused_and_the_model_survives():
    model = classifier(Rematerialised())
    with tap(model, "inner"), pytest.raises(OutfeedError, match=f"'inner' .* {CANNOT_LEAVE}"):
        model.fit(X, Y, verbose=0)
    all_close(model.get_weights(), WEIGHTS)


@compiling_backends
def test_tapping_everything_warns_of_what_it_leaves_out():
    model = classifier(Rematerialised())
    with tap(model, gradients=True) as queue, pytest.warns(OutfeedWarning, match="out 'inner'"):
        model.train_on_batch(X[:8], Y[:8])
    (record,) = queue
    assert "inner" not in record
    close(record["block_grad"], replay()[0][0]["hidden_grad"])


@pytest.mark.backends("torch")
def test_a_layer_in_a_torch_checkpoint_is_recorded_once():
    model = classifier(Rematerialised())
    with tap(model, "inner", gradients=True) as queue:
        model.train_on_batch(X[:8], Y[:8])
    (record,), expected = queue, replay()[0][0]
    all_close(record.values(), [expected["hidden"], expected["hidden_grad"]])
    close(model.get_weights()[0], WEIGHTS[0] - RATE * expected["net/hidden/kernel_grad"])


@pytest.mark.backends("torch")
def test_a_torch_checkpoint_after_frozen_layers_recomputes_the_same_graph():
    class Early(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.second = layers.Activation("tanh", name="first"), layers.Dense(1)

        def call(self, x):
            return keras.remat(lambda x: self.second(ops.square(self.first(x))))(x)

    model = Early()
    model.compile(keras.optimizers.SGD(0.0), lambda y_true, y_pred: ops.sum(y_pred))
    with tap(model, "first", gradients=True) as queue:
        model.train_on_batch(X, X)
    close(queue.dequeue()["first_grad"][0], 2 * np.tanh(X) * model.get_weights()[0].T)


@pytest.mark.backends("tensorflow")
def test_ragged_and_string_outputs():
    import tensorflow as tf

    class Lengths(keras.Model):
        def __init__(self):
            super().__init__()
            self.text = layers.Identity(name="text")
            self.split = layers.Lambda(tf.strings.split, name="ragged")
            self.count = layers.Lambda(lambda words: words.row_lengths(), name="count")

        def build(self, shape):
            pass

        def call(self, x):
            return self.count(self.split(self.text(x)))

    model, text = Lengths(), tf.constant(["a b", "b"])
    with tap(model, "ragged"), pytest.raises(OutfeedError, match="'ragged' is ragged"):
        model(text)
    with tap(model) as queue, pytest.warns(OutfeedWarning, match="ragged|of type string"):
        model(text)
    (record,) = queue
    assert {name: value.tolist() for name, value in record.items()} == {"count": [2, 1]}
    with pytest.warns(OutfeedWarning, match="leaves out 'x', which is of type string"):
        assert list(probe(model, text, filters="count")) == ["count", "y_pred"]
