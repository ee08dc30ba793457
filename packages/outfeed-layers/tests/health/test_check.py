"""`HealthCheck` as a callback. The other files have its findings."""

from contextlib import nullcontext

import keras
import numpy as np
import pytest
from keras import layers, ops

from outfeed_layers import HealthCheck, OutfeedError, OutfeedWarning, tap

from ..support import (
    BACKEND,
    MODES,
    X,
    Y,
    all_close,
    classifier,
    close,
    every_mode,
    fit,
    one_backend,
    replay,
)


def sampled_steps(check):
    return sorted(set(check.to_frame()["step"]))


@pytest.mark.quick
@every_mode
def test_one_callback_is_enough_and_leaves_no_trace(mode, tmp_path, capsys):
    steps, weights = replay(epochs=4)
    with mode.scope():
        model, check = classifier(**mode.options), HealthCheck(tmp_path / "new" / "health.html")
        fit(model, epochs=4, validation_data=(X[:8], Y[:8]), callbacks=[check])
    assert "Not checked" not in capsys.readouterr().out
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["health.html"]
    rows = check.to_frame().query("name == 'hidden_grad'")
    assert list(rows["step"]) == [0, 1, 2, 3, 5, 7, 10, 11]
    close(rows["std"], [steps[step]["hidden_grad"].std() for step in rows["step"]])
    all_close(model.get_weights(), weights)
    assert not hasattr(model.train_function, "known")
    assert not hasattr(model.test_function, "known")
    assert not any("call" in vars(layer) for layer in model.layers)


def test_an_unbuilt_model_with_dead_units_is_reported_in_words(capsys):
    dead = layers.Dense(4, "relu", bias_initializer=keras.initializers.Constant(-50), name="hidden")
    model = keras.Sequential([dead, layers.Dense(1)])
    model.compile("sgd", "mse")
    fit(model, epochs=3, callbacks=[HealthCheck()])
    printed = " ".join(capsys.readouterr().out.split())
    assert "- initializer: The biases of 'hidden' are initialised to -50" in printed
    assert "Symptom: 4 of the 4 units of 'hidden' (100%) are dead since step 0" in printed


@one_backend
def test_a_verdict_on_one_output_says_that_the_findings_are_about_another():
    x = np.random.default_rng(0).normal(size=(256, 2))
    inputs = keras.Input((2,))
    price = layers.Dense(1, kernel_initializer=keras.initializers.Constant(-1), name="price")
    kind = layers.Dense(1, "sigmoid", name="kind")
    model = keras.Model(inputs, [price(inputs), kind(inputs)])
    model.compile("adam", ["mse", keras.losses.BinaryCrossentropy(from_logits=True)])
    check = HealthCheck(verbose=False)
    fit(model, x, [x[:, :1], (x[:, 1:] > 0) * 1.0], batch_size=64, callbacks=[check])
    assert {finding.layer for finding in check.findings} == {"kind"}
    assert "the output 'price' is no better" in check.verdict
    assert "The findings are about 'kind', and none is about 'price'." in check.verdict


@one_backend
def test_trained_weights_are_bit_identical():
    def train(*callbacks):
        keras.utils.set_random_seed(0)
        extra = [layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(4, "gelu")]
        model = keras.Sequential([keras.Input((5,)), layers.Dense(8, "relu"), *extra])
        model.compile("adam", "mse")
        fit(model, y=X[:, :4], epochs=3, callbacks=list(callbacks))
        return model.get_weights()

    all_close(train(HealthCheck(verbose=False)), train(), 0)


def test_it_runs_beside_a_tap_and_in_long_executions():
    model, check = classifier(steps_per_execution=3), HealthCheck(verbose=False)
    with tap(model, "hidden", every=4) as queue:
        fit(model, epochs=5, callbacks=[check])
    assert sampled_steps(check) == [0, 3, 6, 9, 12]
    all_close(queue.dequeue()["hidden"], [step["hidden"] for step in replay(epochs=5)[0][::4]])


@one_backend
def test_a_long_run_keeps_its_first_and_last_samples_and_reports_on_the_way(tmp_path, monkeypatch):
    monkeypatch.setattr("outfeed_layers._health.check._SECONDS_BETWEEN_REPORTS", 0)
    monkeypatch.setattr("outfeed_layers._health.check._TRAINING_PER_REPORT", 0)
    model, path = keras.Sequential([keras.Input((5,)), layers.Dense(1)]), tmp_path / "health.html"
    model.compile("sgd", "mse")
    check, written = HealthCheck(path, every=1, verbose=False), []
    look = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, logs: written.append(
            f"after {22 * epoch} steps" in path.read_text()
        )
    )
    fit(model, batch_size=1, epochs=4, callbacks=[check, look])
    steps = sampled_steps(check)
    assert (len(steps), steps[:8], steps[-8:]) == (64, [*range(8)], [*range(80, 88)])
    assert np.diff(steps).max() == 2
    assert written == [True] * 4


@one_backend
def test_an_interrupted_run_leaves_the_layers_alone_and_the_check_usable():
    def interrupt(batch, logs):
        raise KeyboardInterrupt

    model, check = classifier(), HealthCheck(verbose=False)
    with pytest.raises(KeyboardInterrupt):
        fit(model, callbacks=[check, keras.callbacks.LambdaCallback(on_train_batch_end=interrupt)])
    assert not any("call" in vars(layer) for layer in model.layers)
    fit(model, callbacks=[check])
    assert sampled_steps(check) == [0, 1, 2]
    assert not hasattr(model.train_function, "known")


@one_backend
def test_what_it_cannot_see_is_said(capsys):
    each = layers.TimeDistributed(
        keras.Sequential([layers.Dense(1, name="inside")], name="body"), name="each"
    )
    model = keras.Sequential([keras.Input((5, 1)), each])
    model.compile("sgd", "mse")
    fit(model, X[..., None], X[..., None], callbacks=[HealthCheck()])
    assert "Not checked: HealthCheck leaves out 'each/body/inside'" in capsys.readouterr().out


@one_backend
def test_a_run_too_short_to_judge_says_so(capsys):
    fit(classifier(), callbacks=[HealthCheck()])
    assert "Not checked: Whether each layer's weights move" in capsys.readouterr().out


@one_backend
def test_one_call_with_a_gradient_is_enough(capsys):
    class Bootstrapped(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(1)

        def call(self, x):
            return ops.stop_gradient(self.dense(-x)) + self.dense(x)

        def train_step(self, *args):  # In a step of one's own, no gradient is taken as zero.
            return super().train_step(*args)

    model = Bootstrapped()
    model.compile("sgd", "mse")
    fit(model, y=X[:, :1], epochs=2, callbacks=[HealthCheck()])
    assert "no gradient" not in capsys.readouterr().out


@one_backend
def test_bad_arguments_are_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="HealthCheck cannot write to"):
        HealthCheck(tmp_path / "file" / "health.html")
    with pytest.raises(IsADirectoryError, match="Name a file"):
        HealthCheck(tmp_path)
    with pytest.raises(OutfeedError, match="`every` must be"):
        HealthCheck(every=0)
    with pytest.raises(OutfeedError, match="matches no layer"):
        fit(classifier(), callbacks=[HealthCheck(filters="typo")])


def sigmoid_regression(*first):
    model = keras.Sequential([keras.Input((5,)), *first, layers.Dense(1, "sigmoid", name="out")])
    model.compile("sgd", "mse")
    return model


@one_backend
def test_what_is_certain_is_said_before_the_first_epoch_ends(capsys):
    printed = []
    look = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: printed.append(capsys.readouterr().out)
    )
    fit(sigmoid_regression(), y=5 * X[:, 0], batch_size=4, callbacks=[look, HealthCheck()])
    assert "- output: The last layer, 'out', has a sigmoid" in printed[0]


@one_backend
def test_ctrl_c_inside_a_step_prints_the_diagnosis_and_writes_the_page(tmp_path, capsys):
    calls = []

    def count(x):
        calls.append(x)
        if len(calls) == 12:
            raise KeyboardInterrupt
        return x

    model, path = sigmoid_regression(layers.Lambda(count, (5,))), tmp_path / "health.html"
    with pytest.raises(KeyboardInterrupt):
        fit(model, y=5 * X[:, 0], epochs=9, callbacks=[HealthCheck(path)])
    assert "on the interrupted run" in capsys.readouterr().out
    assert "Training was interrupted" in path.read_text()
    assert "has a sigmoid" in path.read_text()
    assert not hasattr(model.train_function, "known")


@one_backend
def test_ctrl_c_between_steps_keeps_the_findings_and_leaves_no_old_page(tmp_path):
    def interrupt(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    path = tmp_path / "health.html"
    path.write_text("Training ended long ago.")
    check = HealthCheck(path, verbose=False)
    stop = keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)
    with pytest.raises(KeyboardInterrupt):
        fit(sigmoid_regression(), y=5 * X[:, 0], epochs=9, callbacks=[check, stop])
    assert "Training had not ended" in path.read_text()
    assert check.findings[0].kind == "output"


@one_backend
def test_a_page_that_cannot_be_written_does_not_end_the_fit(tmp_path, capsys):
    check = HealthCheck(tmp_path / "gone" / "health.html")
    (tmp_path / "gone").rmdir()
    with pytest.warns(OutfeedWarning, match="could not write"):
        assert len(fit(classifier(), epochs=2, callbacks=[check]).epoch) == 2
    printed = capsys.readouterr().out
    assert "HealthCheck: The" in printed
    assert "The page is" not in printed


@one_backend
def test_steps_that_it_cannot_record_are_reported(capsys):
    class Own(keras.Sequential):
        def make_train_function(self, force=False):
            self.train_function = lambda batches: self.train_step(next(iter(batches)))

    model = Own([keras.Input((5,)), layers.Dense(1)])
    model.compile("sgd", "mse")
    fit(model, y=X[:, 0], callbacks=[HealthCheck()])
    assert "Not checked: 3 of 3 training steps" in capsys.readouterr().out


@pytest.mark.backends("tensorflow")
def test_preprocessing_needs_no_gradient():
    prepare = [layers.Rescaling(2.0), layers.Resizing(2, 2, interpolation="area")]
    stack = [keras.Input((4, 4, 1)), *prepare, layers.Flatten(), layers.Dense(1, name="out")]
    model, check = keras.Sequential(stack), HealthCheck(verbose=False)
    model.compile("sgd", "mse")
    fit(model, np.resize(X, (22, 4, 4, 1)), callbacks=[check])
    assert {name for name in check.to_frame()["name"] if name.endswith("_grad")} == {"out_grad"}


class Cliff(layers.Layer):
    """Turns to NaN once training has pushed its weight below zero."""

    def __init__(self, direction):
        super().__init__(name="cliff")
        self.direction = direction
        self.height = self.add_weight(shape=(), initializer=keras.initializers.Constant(0.35))

    def call(self, x):
        self.add_loss(ops.convert_to_tensor(self.height) * 1.0)  # Each step takes 0.1 off.
        power = ops.sqrt(self.height) * self.height
        # `where` hides the NaN from the forward pass only.
        return x + 1e-6 * (power if self.direction == "forward" else ops.where(power > 0, power, 0))


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("size", ["small", "too large to copy"])
@pytest.mark.parametrize("mode", MODES[-1:], ids=str)
def test_a_nan_in_a_step_that_was_not_sampled_is_traced_to_its_layer(
    direction, size, mode, monkeypatch
):
    if size != "small":
        monkeypatch.setattr("outfeed_layers._health.watch.monitor.MOST_WEIGHTS", 10)
    with mode.scope():
        stack = [keras.Input((5,)), layers.Dense(4), Cliff(direction), layers.Dense(1)]
        model, check = keras.Sequential(stack), HealthCheck(verbose=False)
        model.compile(keras.optimizers.SGD(0.1), "mse", **mode.options)
        with tap(model, "cliff", statistics=True) if BACKEND == "torch" else nullcontext() as queue:
            fit(model, X[:16], X[:16, 0], batch_size=2, callbacks=[check])
    (finding,) = check.findings
    assert (finding.kind, finding.layer, finding.evidence["steps"]) == ("non_finite", "cliff", [4])
    assert ("forward pass" in finding.message) == (direction == "forward")
    # The replay has left no trace.
    assert int(model.optimizer.iterations.numpy()) == 8
    assert np.isnan(model.get_weights()[2])
    assert queue is None or [record.step for record in queue] == list(range(8))


@pytest.mark.backends("tensorflow")
def test_a_nan_is_traced_to_its_layer_where_the_batch_is_text_and_executions_are_long():
    words = layers.TextVectorization(output_mode="multi_hot", vocabulary=["a", "b"])
    stack = [keras.Input((), dtype="string"), words, layers.Dense(4), Cliff("forward")]
    model, check = keras.Sequential([*stack, layers.Dense(1)]), HealthCheck(verbose=False)
    model.compile(keras.optimizers.SGD(0.1), "mse", steps_per_execution=3)
    texts = np.array(["a", "b"] * 9, object)
    fit(model, texts, X[:18, 0], batch_size=2, callbacks=[check])
    (finding,) = check.findings
    assert (finding.layer, finding.evidence["steps"]) == ("cliff", [4])


@one_backend
def test_a_nan_that_a_callback_sets_is_not_blamed_on_a_layer():
    model, check = classifier(), HealthCheck(verbose=False)

    def spoil(batch, logs):
        if batch == 9:
            model.weights[0].assign(np.full((5, 4), np.nan))

    spoiling = keras.callbacks.LambdaCallback(on_train_batch_begin=spoil)
    fit(model, batch_size=1, callbacks=[spoiling, check])
    assert "outside any training step" in check.findings[0].message


@one_backend
def test_keras_2_is_refused_by_name():
    old_model = type("Sequential", (), {"__module__": "tf_keras.src.engine.sequential"})()
    with pytest.raises(OutfeedError, match="needs Keras 3"):
        tap(old_model)
    with pytest.raises(OutfeedError, match="needs Keras 3"):
        HealthCheck()._implements_train_batch_hooks()
