"""`<name>_grad` is the loss's gradient at the output, in the cases where that is hard."""

import collections
import types

import keras
import numpy as np
import pytest
from keras import layers, ops

from outfeed_layers import (
    HealthCheck,
    Outfeed,
    OutfeedError,
    OutfeedOptimizer,
    OutfeedQueue,
    probe,
    tap,
)

from ..support import (
    EAGER,
    MODES,
    RATE,
    X,
    Y,
    all_close,
    classifier,
    close,
    describes,
    every_mode,
    fit,
    replay,
)


def summed(y_true, y_pred):
    """A loss whose gradient is one over the batch size, everywhere."""
    return ops.sum(y_pred, axis=-1)


def one_step(model, x=X[:4], y=X[:4], loss=summed, **options):
    model.compile(keras.optimizers.SGD(RATE), loss, **options)
    with tap(model, gradients=True) as queue:
        model.train_on_batch(x, y)
    (record,) = queue
    return record


@pytest.mark.quick
def test_frozen_layers_have_gradients_too():
    model = classifier()
    model.get_layer("hidden").trainable = False
    record = one_step(model, X[:8], Y[:8], "sparse_categorical_crossentropy")
    expected = replay()[0][0]
    all_close(record.values(), [expected[name] for name in record])
    assert record.gradients == {"doubled_grad", "hidden_grad", "classes_grad"}


def test_branches_shared_layers_and_dead_ends():
    class Branches(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.dead = layers.Dense(5, name="dense"), layers.ReLU(name="dead")
            self.same = layers.Identity(name="same")
            self.triple = layers.Rescaling(3.0, name="triple")
            self.index = layers.Lambda(lambda x: ops.argmax(x, -1), (), name="index")

        def call(self, x):
            x = self.dense(x)
            self.index(x)
            return (
                x + 2 * self.same(x) + self.triple(self.triple(x)) + ops.stop_gradient(self.dead(x))
            )

    record = one_step(Branches())
    expected = {"dense": 12, "same": 2, "triple": 3, "triple#2": 1, "dead": 0}
    assert record.gradients == {f"{name}_grad" for name in expected}
    for name, slope in expected.items():
        close(record[f"{name}_grad"], np.full((4, 5), slope / 4))
    close(record["index"], record["dense"].argmax(-1))


@pytest.mark.parametrize("mode", MODES[:1] + EAGER, ids=str)
def test_gradient_at_a_sigmoid_that_ends_a_nested_model(mode):
    head = keras.Sequential([layers.Dense(2, "sigmoid", name="chance")], name="head")
    y = (X[:4, :2] > 0).astype("float32")
    model = keras.Sequential([keras.Input((5,)), head])
    record = one_step(model, y=y, loss="binary_crossentropy", **mode.options)
    p = record["chance"]
    all_close([record["chance_grad"], record["head_grad"]], [(p - y) / (p * (1 - p)) / 8] * 2)


@pytest.mark.backends("tensorflow")
def test_an_activity_regulariser_is_part_of_the_loss():
    dense = layers.Dense(2, activity_regularizer=keras.regularizers.L2(0.5), name="dense")
    model = keras.Sequential([keras.Input((5,)), dense])
    # Only newer versions of Keras divide the penalty by the batch size.
    penalty = dense.activity_regularizer(model(X[:4]))
    share = ops.convert_to_numpy(model.losses[0] / penalty)
    record = one_step(model)
    close(record["dense_grad"], 1 / 4 + share * record["dense"])


def test_a_saturated_softmax_still_learns_from_its_logits():
    untapped, model = classifier(), classifier()
    fit(untapped, X[:8] * 100, Y[:8])
    with tap(model, gradients=True) as queue:
        fit(model, X[:8] * 100, Y[:8])
    (record,) = queue
    assert (record["classes"][np.arange(8), Y[:8]] == 0).any()
    assert np.isfinite(record["classes_grad"]).all()
    all_close(model.get_weights(), untapped.get_weights())


def test_masks_pass_through_layers_and_taps():
    queue = OutfeedQueue()
    model = keras.Sequential(
        [
            keras.Input((4,), dtype="int32"),
            Outfeed(queue, name="tokens"),
            layers.Embedding(5, 2, mask_zero=True, name="embedded"),
            Outfeed(queue, name="fed"),
            layers.Dense(2, name="dense"),
            layers.GlobalAveragePooling1D(name="pooled"),
        ]
    )
    tokens = np.array([[1, 2, 0, 0], [3, 4, 1, 0]], "int32")
    record = one_step(model, tokens, X[:2, :2])
    close(record["pooled"], [record["dense"][0, :2].mean(0), record["dense"][1, :3].mean(0)])
    close(record["dense_grad"][..., 0], [[1 / 4, 1 / 4, 0, 0], [1 / 6, 1 / 6, 1 / 6, 0]])
    (recorded,) = queue.dequeue()["tokens"]
    assert recorded.dtype == "int32"
    assert (recorded == tokens).all()


class Outputs(dict):
    """A container that `keras.tree` does not open."""


Pair = collections.namedtuple("Pair", "b a")
CONTAINERS = {
    "tuple": (lambda x: (x, x), 0, 1),
    "list": (lambda x: [x, None, x], 0, 2),
    "named tuple": (lambda x: Pair(x, x), 0, 1),
    "dict": (lambda x: {"b": x, "a": x}, "b", "a"),
    "dict subclass": (lambda x: Outputs(b=x, a=x), "b", "a"),
    "read-only mapping": (lambda x: types.MappingProxyType({"b": x, "a": x}), "b", "a"),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_each_output_has_its_own_gradient_in_any_container(container):
    pack, first, second = CONTAINERS[container]

    class Twice(keras.Layer):
        def call(self, x):
            return pack(x)

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.twice = layers.Dense(1), Twice(name="twice")

        def call(self, x):
            both = self.twice(self.dense(x))
            assert type(both) is type(pack(x))
            return 2 * both[first] + 3 * both[second]

    model = Net()
    model(X)
    model.compile("sgd", lambda _, output: output)
    with tap(model, "twice", gradients=True) as queue:
        model.train_on_batch(X, Y)
    (record,) = queue
    close(record[f"twice/{first}_grad"], np.full((len(X), 1), 2 / len(X)))
    close(record[f"twice/{second}_grad"], np.full((len(X), 1), 3 / len(X)))


def test_the_unused_state_of_a_gru_has_no_gradient():
    inputs = keras.Input((5, 1))
    output, _ = layers.GRU(2, return_state=True, name="gru")(inputs)
    model = keras.Model(inputs, output)
    model.compile("sgd", lambda _, output: output)
    with tap(model, gradients=True) as queue:
        model.train_on_batch(X[..., None], Y)
    (record,) = queue
    close(record["gru/0_grad"], np.full((len(X), 2), 0.5 / len(X)))
    assert not record["gru/1_grad"].any()


def test_a_model_without_trainable_weights_is_refused():
    model = classifier()
    model.trainable = False
    with pytest.raises(OutfeedError, match="no trainable weights"):
        one_step(model)


@pytest.mark.usefixtures("mixed_float16")
@every_mode
def test_mixed_float16_gradients_come_unscaled(mode):
    weights = OutfeedQueue()
    with mode.scope():
        inner = OutfeedOptimizer(keras.optimizers.SGD(RATE), weights)
        optimizer = keras.optimizers.LossScaleOptimizer(inner, 64.0, dynamic_growth_steps=1)
        model = classifier(optimizer=optimizer, **mode.options)
        with tap(model, "hidden", gradients=True) as queue:
            fit(model, X[:16], Y[:16])
    steps = replay()[0][:2]
    for record, of_weights, step, scale in zip(queue, weights, steps, (64, 128), strict=True):
        assert record.loss_scale == of_weights.loss_scale == scale
        assert (record["hidden"].dtype, record["hidden_grad"].dtype) == ("float16", "float32")
        close(record["hidden_grad"], step["hidden_grad"], 0.03)
        all_close(of_weights.values(), [step[name] for name in of_weights], 0.05)


@pytest.mark.usefixtures("mixed_float16")
def test_mixed_float16_keeps_a_large_float32_value():
    queue = OutfeedQueue()
    large = layers.Rescaling(1e5, dtype="float32", name="large")
    inputs = keras.Input((2,))
    model = keras.Model(inputs, Outfeed(queue, name="fed")(large(inputs)))
    assert model.output.dtype == "float32"
    with tap(model, "large", statistics=True) as tapped:
        assert (model.predict_on_batch(np.ones((1, 2), "float32")) == 1e5).all()
    assert (queue.dequeue()["fed"][0] == 1e5).all()
    assert tapped.dequeue()["large"][0].mean == 1e5


@pytest.mark.quick
def test_a_fixed_loss_scale_is_divided_out():
    weights = OutfeedQueue()
    optimizer = OutfeedOptimizer(keras.optimizers.SGD(RATE, loss_scale_factor=512.0), weights)
    model = classifier(optimizer=optimizer)
    with tap(model, "hidden", gradients=True) as queue:
        model.train_on_batch(X[:8], Y[:8])
    expected = replay()[0][0]
    for record in (*queue, *weights):
        assert record.loss_scale is None
        all_close(record.values(), [expected[name] for name in record])


def test_bfloat16_keeps_its_type():
    model = keras.Sequential([keras.Input((5,)), layers.Dense(5, dtype="mixed_bfloat16", name="d")])
    record = one_step(model)
    assert record["d"].dtype.name == record["d_grad"].dtype.name == "bfloat16"
    assert (record["d_grad"] == 0.25).all()


@pytest.mark.backends("torch")
@pytest.mark.parametrize(("statistics", "trainable"), [(False, True), (True, True), (False, False)])
def test_later_work_in_place_changes_neither_value_nor_gradient(statistics, trainable):
    class InPlace(keras.Layer):
        def call(self, x):
            return x.mul_(3)

    dense = layers.Dense(5, kernel_initializer="identity", name="dense", trainable=trainable)
    last = layers.Dense(5, kernel_initializer="identity", name="last")
    model = keras.Sequential([keras.Input((5,)), dense, InPlace(), last])
    model.compile("sgd", summed)
    with tap(model, "dense", gradients=True, statistics=statistics) as queue:
        model.train_on_batch(X[:4], X[:4])
    (record,), same = queue, describes if statistics else close
    same(record["dense"], X[:4])
    same(record["dense_grad"], np.full((4, 5), 3 / 4))


class TwoNames(keras.Model):
    """Changes a tensor in place through one name, and reads it through the other."""

    def __init__(self, same, changed, trainable=True):
        super().__init__()
        self.first = layers.Dense(5, kernel_initializer="identity", trainable=trainable)
        self.last = layers.Dense(5, kernel_initializer="identity")
        self.same, self.changed = same, changed
        self(X[:4])
        self.compile(keras.optimizers.SGD(RATE), summed)

    def call(self, x):
        before = self.first(x).clone()
        names = [before, self.same(before)]
        names[self.changed].mul_(self.last(x))
        return names[1 - self.changed] * 2


@pytest.mark.backends("torch")
@pytest.mark.parametrize("changed", [0, 1])
@pytest.mark.parametrize("same", [layers.Identity, lambda name: layers.Reshape((5,), name=name)])
def test_work_in_place_through_a_second_name_trains_as_without_a_tap(same, changed):
    plain, tapped, checked = (TwoNames(same(name="same"), changed) for _ in range(3))
    plain.train_on_batch(X[:4], X[:4])
    with tap(tapped, gradients=True) as queue:
        tapped.train_on_batch(X[:4], X[:4])
    checked.fit(X[:4], X[:4], shuffle=False, verbose=0, callbacks=[HealthCheck(verbose=False)])
    all_close(tapped.get_weights(), plain.get_weights())
    all_close(checked.get_weights(), plain.get_weights())
    (record,) = queue
    close(record[f"{tapped.first.name}_grad"], X[:4] / 2)
    close(record["same_grad"], X[:4] / 2)


class Residual(keras.Model):
    """The input of "same" has another use, which is no part of the gradient of "same"."""

    def __init__(self, same, in_place, used_before=False):
        super().__init__()
        self.first = layers.Dense(5, kernel_initializer="identity", name="first")
        self.same = keras.Sequential([same(name="same")], name="branch")
        self.in_place = in_place
        self.used_before = used_before
        self(X)
        self.compile(keras.optimizers.SGD(RATE), "mse")

    def call(self, x):
        hidden = self.first(x)
        skip = ops.tanh(hidden)
        x = self.same(hidden)
        if self.used_before:
            skip = skip + ops.tanh(x)
        if not self.in_place:
            return (x + skip) * 3
        x += skip
        x *= 3
        return x


@pytest.mark.quick
@pytest.mark.backends("torch")
@pytest.mark.parametrize("filters", [None, "same"])
@pytest.mark.parametrize("same", [lambda name: layers.Dropout(0.0, name=name), layers.Flatten])
def test_a_residual_add_in_place_records_what_the_plain_add_does(same, filters):
    def results(model):
        probed = probe(model, X, X, filters=filters)
        with tap(model, filters, gradients=True) as queue:
            model.train_on_batch(X, X)
        return probed, *queue, dict(enumerate(model.get_weights()))

    expected = results(Residual(same, in_place=False))
    for ours, theirs in zip(results(Residual(same, in_place=True)), expected, strict=True):
        assert set(ours) == set(theirs)
        all_close([ours[name] for name in theirs], theirs.values())


class Keeps(keras.Layer):
    """Its output, which is a view with other strides than its owner's, stays in a list."""

    def __init__(self, kept, name):
        super().__init__(name=name)
        self.keep = kept.append

    def call(self, x):
        output = (x.T.contiguous() * 1).T
        self.keep(output)
        return output


class KeptName(TwoNames):
    def __init__(self, changed, trainable=True):
        kept = []
        self.__dict__["take"] = kept.pop
        super().__init__(Keeps(kept, "same"), changed, trainable)

    def call(self, x):
        returned = self.same(self.first(x))
        names = [self.take(), returned]
        names[self.changed].mul_(self.last(x))
        return names[1 - self.changed] * 2


@pytest.mark.backends("torch")
@pytest.mark.parametrize("changed", [0, 1])
def test_an_output_that_its_layer_keeps_has_the_right_gradient_under_work_in_place(changed):
    plain, tapped = KeptName(changed), KeptName(changed)
    plain.train_on_batch(X[:4], X[:4])
    with tap(tapped, "same", gradients=True) as queue:
        tapped.train_on_batch(X[:4], X[:4])
    all_close(tapped.get_weights(), plain.get_weights(), 0)
    close(queue.dequeue()["same_grad"][0], X[:4] / 2)


@pytest.mark.backends("torch")
@pytest.mark.parametrize("changed", [0, 1])
@pytest.mark.parametrize("case", ["used before", "input behind frozen", "kept behind frozen"])
def test_work_in_place_that_allows_no_right_gradient_is_refused(case, changed):
    if case.startswith("kept"):
        model = KeptName(changed, trainable=False)
    elif case == "used before":
        model = Residual(layers.Identity, in_place=True, used_before=True)
    else:
        model = TwoNames(layers.Identity(name="same"), changed, trainable=False)
    weights = model.get_weights()
    with (
        pytest.raises(OutfeedError, match=r"'same'.* shares its memory"),
        tap(model, "same", gradients=True),
    ):
        model.train_on_batch(X[:4], X[:4])
    all_close(model.get_weights(), weights)
    model.train_on_batch(X[:4], X[:4])


@pytest.mark.backends("torch")
@pytest.mark.parametrize("rows", [4, 2**14])
def test_a_backward_pass_may_overwrite_its_gradient(rows):
    import torch

    class Overwriting(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 3)
        backward = staticmethod(lambda ctx, gradient: gradient.mul_(3))

    tripled = layers.Lambda(lambda x: Overwriting.apply(x), (5,), name="out")
    doubled = layers.Rescaling(2.0)
    model = keras.Sequential([keras.Input((5,)), layers.Dense(5, name="in"), tripled, doubled])
    x = np.ones((rows, 5), "float32")
    record = one_step(model, x, x)
    close(record["out_grad"] * rows, 2 * x)
    close(record["in_grad"] * rows, 6 * x)
