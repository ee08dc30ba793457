"""Which layers `tap` records, under which names, and what it leaves behind."""

import contextlib
import gc
import re
import types
import warnings
import weakref

import keras
import numpy as np
import pytest
from keras import layers

from outfeed_layers import OutfeedError, OutfeedWarning, probe, tap

from .support import (
    BACKEND,
    FRAMEWORK,
    JIT,
    WEIGHTS,
    X,
    Y,
    all_close,
    batches,
    classifier,
    close,
    compiling_backends,
    every_mode,
    fit,
    forward,
    one_backend,
    replay,
)


class Block(keras.Layer):
    """Creates its layer late, in `build`."""

    def build(self, shape):
        self.dense = layers.Dense(3, name="dense")
        self.dense.build(shape)

    def call(self, x):
        return self.dense(x) + 1


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.first, self.second = Block(name="first"), Block(name="second")
        self.head = layers.Dense(1, name="head")

    def call(self, x):
        return self.head(self.second(self.first(x)))


def names(model, *arguments, x=X):
    with tap(model, *arguments) as queue:
        model(x)
    (record,) = queue
    return list(record)


def test_an_unbuilt_subclassed_model_gives_one_record_per_step():
    model = Subclassed()
    model.compile("sgd", "mse")
    with tap(model) as queue:
        fit(model)
    records = list(queue)
    assert [(r.phase, r.step) for r in records] == [("train", 0), ("train", 1), ("train", 2)]
    assert list(records[0]) == ["first/dense", "first", "second/dense", "second", "head"]
    close(records[2]["second"], records[2]["second/dense"] + 1)


@pytest.mark.quick
def test_building_in_predict_records_nothing_extra():
    model = Subclassed()
    with tap(model, "head") as queue:
        predictions = model.predict(X, verbose=0)
    (record,) = queue
    close(record["head"], predictions)


@one_backend
def test_names_are_qualified_only_where_ambiguous():
    inner = keras.Sequential(
        [layers.Dense(2, name="dense"), layers.ReLU(name="relu")], name="inner"
    )
    inputs = keras.Input((5,))
    model = keras.Model(inputs, layers.Dense(1, name="dense")(inner(inputs)))
    assert names(model) == ["inner/dense", "relu", "inner", "dense"]
    assert names(model, ["dense"]) == ["inner/dense", "dense"]
    assert names(model, "inner") == ["inner"]
    assert names(model, "inner/") == ["inner/dense", "relu"]
    assert names(model, "inner/relu") == ["relu"]


@one_backend
def test_layers_with_the_same_path_are_numbered():
    class Twins(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = [layers.ReLU(name="twin"), layers.Rescaling(2.0, name="twin")]

        def call(self, x):
            return self.parts[1](self.parts[0](x))

    assert names(Twins()) == ["twin", "twin@2"]


@one_backend
def test_repeated_calls_and_nested_outputs_get_their_own_names():
    class Split(keras.Layer):
        def call(self, x):
            return {"low": x - 1, "rest": [x + 1]}

    shared, inputs = layers.Rescaling(2.0, name="shared"), keras.Input((5,))
    model = keras.Model(inputs, Split(name="split")(shared(shared(inputs)))["low"])
    with tap(model) as queue:
        model.predict(X, verbose=0)
    (record,) = queue
    assert list(record) == ["shared", "shared#2", "split/low", "split/rest/0"]
    all_close(record.values(), [2 * X, 4 * X, 4 * X - 1, 4 * X + 1])


@one_backend
@pytest.mark.quick
def test_filters_may_be_layers_classes_patterns_and_predicates():
    one, ten = layers.Dense(2, name="dense_1"), layers.Dense(3, name="dense_10")
    inner = keras.Sequential([ten, layers.ReLU(name="relu")], name="inner")
    model = keras.Sequential([keras.Input((5,)), one, inner])
    assert names(model, "dense_1") == names(model, layers.Dense) == ["dense_1", "dense_10"]
    assert names(model, one) == names(model, re.compile("dense_1$")) == ["dense_1"]
    assert names(model, lambda layer: getattr(layer, "units", 0) > 2) == ["dense_10"]
    assert names(model, [one, re.compile("^inner/r")]) == ["dense_1", "relu"]
    for wanted, shown in [(layers.Conv1D, "Conv1D"), (layers.ReLU(name="other"), "<layer other>")]:
        with pytest.raises(OutfeedError, match=f"filter {shown} matches no layer"):
            tap(model, wanted)
    with pytest.raises(OutfeedError, match="`filters` must be"):
        tap(model, [3])


@pytest.mark.quick
@every_mode
def test_the_batch_and_the_pre_activations(mode):
    with mode.scope():
        model = classifier(**mode.options)
        with tap(model, gradients=True, batch=True, pre_activations=True) as queue:
            fit(model, X[:16], Y[:16], sample_weight=np.ones(16))
    for record, step, x, y in zip(
        queue, replay()[0][:2], batches(X[:16]), batches(Y[:16]), strict=True
    ):
        all_close([record["x"], record["y"], record["y_pred"]], [x, y, step["classes"]])
        close(record["sample_weight"], np.ones(8))
        sums = record["hidden/pre_activation"]
        assert sums.min() < 0
        close(np.maximum(sums, 0), step["hidden"])
        close(record["hidden/pre_activation_grad"], step["hidden_grad"] * (sums > 0))
        close(record["classes/pre_activation_grad"], (step["classes"] - np.eye(3)[y]) / 8)
    assert model.get_layer("hidden").activation is keras.activations.relu


@one_backend
def test_the_batch_of_a_direct_call_and_a_clash_of_names():
    model = classifier()
    with tap(model, [], batch=True) as queue:
        model(X)
    (record,) = queue
    all_close(record.values(), [X, forward(WEIGHTS, X)["classes"]])
    with pytest.raises(OutfeedError, match="'y' would name both"):
        tap(classifier(layers.ReLU(name="y")), batch=True)


@compiling_backends
def test_layers_in_a_function_traced_before_the_tap_are_named():
    inner = classifier()
    traced = JIT(lambda x: inner(x))
    traced(X)

    class Outer(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner, self.relu = inner, layers.ReLU(name="relu")

        def call(self, x):
            return self.relu(traced(x))

    model = Outer()
    model(X)
    named = "leaves out '(net|doubled|hidden|classes)'"
    with pytest.warns(OutfeedWarning, match=named), tap(model):
        model(X)


@one_backend
def test_a_filter_that_matches_nothing_lists_the_layers():
    message = "'hiden' matches no layer of 'net'. Its layers are: 'doubled', 'hidden', 'classes'"
    with pytest.raises(OutfeedError, match=message):
        tap(classifier(), ["classes", "hiden"])
    with pytest.raises(OutfeedError, match="not built yet"):
        tap(Subclassed(), "dense")


@one_backend
def test_no_filters_tap_nothing_and_say_so():
    model = classifier()
    with tap(model, []) as queue:
        model(X)
    assert not queue.enqueued
    with pytest.raises(OutfeedError, match="keeps nothing"):
        queue.dequeue()


@one_backend
def test_a_layer_that_never_runs_is_reported():
    model = Subclassed()
    model.spare = layers.ReLU(name="spare")
    with tap(model, "spare") as queue, pytest.warns(OutfeedWarning, match=r"'spare'.*not call"):
        model.predict(X, verbose=0)
    with pytest.raises(OutfeedError, match="Nothing that feeds it was computed"):
        queue.dequeue()
    with tap(model, ["spare", layers.Dense]) as queue:
        model(X)
    for read in (queue.dequeue, lambda: probe(model, X, filters="spare")):
        with pytest.raises(OutfeedError, match=r"'spare'.*not call"):
            read()


@one_backend
def test_an_output_that_is_no_tensor_is_reported():
    class Boxed(keras.Layer):
        def call(self, x):
            return x, types.SimpleNamespace(inner=x)

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.boxed = Boxed(name="boxed")

        def call(self, x):
            return self.boxed(x)[1].inner

    model = Net()
    model(X)
    warned = pytest.warns(OutfeedWarning, match="'boxed/1', which is of type SimpleNamespace")
    with warned, tap(model) as queue:
        close(model.predict(X, verbose=0), X)
    assert list(queue.dequeue()) == ["boxed/0"]


@one_backend
def test_bad_arguments():
    with pytest.raises(TypeError, match="Keras model"):
        tap("model")
    with pytest.raises(OutfeedError, match="no layers"):
        tap(layers.Dense(1))
    with pytest.raises(OutfeedError, match="Add 'train'"):
        tap(classifier(), gradients=True, phases="predict")
    with pytest.raises(OutfeedError, match="'hidden_grad' would name both"):
        tap(classifier(layers.ReLU(name="hidden_grad")), gradients=True)


def test_a_forgotten_with_is_named():
    block = tap(classifier())
    with pytest.raises(AttributeError, match=r"with tap\(model\) as queue"):
        block.dequeue()
    with pytest.raises(TypeError, match=r"with tap\(model\) as queue"):
        list(block)
    with block, pytest.raises(OutfeedError, match="Call `tap` again"), block:
        pass


@pytest.mark.quick
def test_a_trained_model_is_tapped_and_left_as_it_was():
    steps, weights = replay(epochs=3)
    model = classifier()
    fit(model)
    function, variables, config = model.train_function, list(model.weights), model.get_config()
    attributes = [set(vars(part)) for part in (model, model.optimizer, *model.layers)]

    with tap(model, "hidden", gradients=True) as queue:
        assert queue.enqueued
        fit(model)
        assert list(map(id, model.weights)) == list(map(id, variables))
        assert model.get_config() == config
    assert model.train_function is function
    assert [set(vars(part)) for part in (model, model.optimizer, *model.layers)] == attributes

    fit(model)
    all_close(queue.dequeue()["hidden"], [step["hidden"] for step in steps[3:6]])
    all_close(model.get_weights(), weights)


@one_backend
def test_an_error_in_the_block_detaches_too():
    model = classifier()
    with pytest.raises(ZeroDivisionError), tap(model) as queue:
        _ = 1 / 0
    model(X)
    assert len(queue) == 0


@one_backend
def test_compiling_inside_the_block():
    model = classifier()
    fit(model, X[:8], Y[:8])
    with tap(model, "hidden") as queue:
        model.compile(keras.optimizers.SGD(0.0), "sparse_categorical_crossentropy")
        fit(model, X[:8], Y[:8])
    before = model.get_weights()
    fit(model, X[:8], Y[:8])
    assert len(queue) == 1
    all_close(model.get_weights(), before)  # Not the first optimizer's step again.


@one_backend
def test_taps_may_end_in_any_order():
    model = classifier()
    first, second = tap(model, "hidden"), tap(model, ["hidden", "classes"])
    one = first.__enter__()
    model.predict_on_batch(X)
    other = second.__enter__()
    model.predict_on_batch(X)
    first.__exit__(None, None, None)
    model.predict_on_batch(X)
    second.__exit__(None, None, None)
    model.predict_on_batch(X)
    assert [list(record) for record in one] == [["hidden"]] * 2
    assert [list(record) for record in other] == [["hidden", "classes"]] * 2


@one_backend
def test_a_tapped_backbone_records_while_the_outer_model_runs():
    backbone = classifier()
    outer = keras.Sequential([keras.Input((5,)), backbone, layers.Dense(1)])
    outer.predict_on_batch(X)
    with tap(backbone, "hidden") as queue:
        outer.predict_on_batch(X)
    outer.predict_on_batch(X)
    (record,) = queue
    close(record["hidden"], forward(WEIGHTS, X)["hidden"])


def test_direct_calls_are_steps_of_their_own_phase():
    model = classifier()
    no_gradients = pytest.warns(OutfeedWarning, match="no training step")
    with no_gradients, tap(model, gradients=True, every=2) as queue:
        for rows in (1, 2, 3):
            model(X[:rows])
        model(keras.Input((5,)))
    records = list(queue)
    assert [(record.phase, record.step) for record in records] == [("call", 0), ("call", 2)]
    all_close(records[1].values(), forward(WEIGHTS, X[:3]).values())


@one_backend
def test_a_quantized_layer_is_tapped():
    model = classifier()
    model.get_layer("classes").quantize("int8")
    with tap(model, "classes") as queue:
        predictions = model.predict(X, verbose=0)
    close(queue.dequeue()["classes"][0], predictions)


@pytest.mark.backends("torch")  # The others' compilation caches keep functions for a while.
def test_the_queue_does_not_keep_the_model_alive():
    model = classifier()
    with tap(model, gradients=True) as queue:
        fit(model)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
    assert np.isfinite(queue.dequeue()["hidden"][0]).all()


def test_training_that_the_tap_did_not_see_is_reported():
    model = classifier()
    block = tap(model, phases="train")
    late = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: stack.enter_context(block))
    with pytest.warns(OutfeedWarning, match="Open the tap before"), contextlib.ExitStack() as stack:
        fit(model, callbacks=[late])


def test_changing_the_weights_in_a_tap_keeps_its_records_readable():
    model = classifier()
    with tap(model) as queue:
        for weight in model.weights:
            weight.assign(weight * 0.5)
        model.predict_on_batch(X)
    (record,) = queue
    close(record["classes"], forward([weight / 2 for weight in WEIGHTS], X)["classes"])


def test_loading_weights_is_not_taken_for_training(tmp_path):
    trained, model = classifier(), classifier()
    fit(trained, X[:8], Y[:8], batch_size=4)
    trained.save_weights(tmp_path / "trained.weights.h5")

    def through_the_backend():
        if BACKEND == "tensorflow":
            path = FRAMEWORK.train.Checkpoint(model=trained).save(tmp_path / "checkpoint")
            FRAMEWORK.train.Checkpoint(model=model).restore(path).expect_partial()
            assert int(model.optimizer.iterations.numpy()) == 2
        elif BACKEND == "torch":
            model.load_state_dict(trained.state_dict())

    def assign():
        for mine, theirs in zip(model.weights, trained.weights, strict=True):
            mine.assign(theirs)
        model.optimizer.iterations.assign(7)

    loads = [
        through_the_backend,
        lambda: model.load_weights(tmp_path / "trained.weights.h5"),
        lambda: model.set_weights(trained.get_weights()),
        assign,
    ]
    model.optimizer.build(model.trainable_weights)
    for load in loads[BACKEND == "jax" :]:
        model.set_weights(WEIGHTS)
        with warnings.catch_warnings(action="error", category=OutfeedWarning), tap(model):
            load()
        all_close(model.get_weights(), trained.get_weights())
    with warnings.catch_warnings(action="error", category=OutfeedWarning), tap(model):
        model.set_weights(WEIGHTS)
        model.predict(X, verbose=0)  # On JAX, this assigns the weights back.
