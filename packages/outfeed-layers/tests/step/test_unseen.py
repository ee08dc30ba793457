"""What runs outside the recorded steps is refused, however it was compiled, and nothing else is."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from keras import layers, ops

from outfeed_layers import (
    NpzSink,
    Outfeed,
    OutfeedCallback,
    OutfeedError,
    OutfeedQueue,
    OutfeedWarning,
    probe,
    read_npz,
    recorded,
    tap,
)

from ..support import (
    BACKEND,
    FRAMEWORK,
    JIT,
    WEIGHTS,
    X,
    Y,
    all_close,
    classifier,
    close,
    compiling_backends,
    fit,
    forward,
    one_backend,
    replay,
)
from ..test_loop import trainer
from .test_custom_steps import gradients_of

BATCH = X[:8], Y[:8]


def undecorated(function):
    return function


@contextlib.contextmanager
def refused(block, match="@recorded"):
    """The tap warns, and the first read raises although the queue has records."""
    with pytest.warns(OutfeedWarning), block as queue:
        yield queue
    with pytest.raises(OutfeedError, match=f"incomplete.*{match}"):
        queue.dequeue()


def inference(model):
    if BACKEND == "jax":
        values = [weight.value for weight in model.weights]
        return lambda x: model.stateless_call(values, [], x)[0]
    return lambda x: model(x)


@pytest.mark.quick
@compiling_backends
@pytest.mark.parametrize("phases", [None, "train"])
def test_each_tap_refuses_a_loop_that_was_traced_earlier_and_leaves_its_training_alone(phases):
    model = classifier()
    seen, _ = trainer(model, recorded(model, jit=JIT))
    step, trained = trainer(model, JIT)
    step(*BATCH)
    for start in (8, 16):
        with refused(tap(model, "hidden", phases=phases)) as queue:
            step(X[start : start + 8], Y[start : start + 8])
            weights = [np.array(weight) for weight in trained()]
            seen(*BATCH)
            model.set_weights(weights)
        assert [record.phase for record in queue] == ["train"]
    all_close(weights, replay()[1])
    step(*BATCH)
    assert not len(queue)


@pytest.mark.quick
@compiling_backends
def test_inference_that_was_traced_earlier_is_refused_in_every_tap_and_thread():
    model = classifier()
    predict = JIT(inference(model))
    predict(X)
    for filters in ("hidden", "hidden", "classes"):
        with refused(tap(model, filters)), ThreadPoolExecutor(1) as thread:
            model(X)
            outputs = thread.submit(predict, X).result()
        close(outputs, forward(WEIGHTS, X)["classes"])


@compiling_backends
def test_a_trace_that_one_tap_let_through_does_not_hide_from_the_next():
    model, other = classifier(), classifier()
    predict = JIT(inference(model))
    with tap(other):
        predict(X)
        with refused(tap(model)):
            model(X)
            predict(X)
        predict(X)


@pytest.mark.backends("tensorflow")
def test_each_trace_of_a_function_is_looked_at():
    model = classifier()
    maybe = JIT(lambda x, runs: model(x) if runs else x)
    maybe(X, False), maybe(X, True)
    with refused(tap(model)):
        model(X)
        maybe(X, False), maybe(X, True)


@pytest.mark.quick
@pytest.mark.backends("jax")
def test_a_scan_that_was_traced_earlier_is_refused():
    model = classifier()
    predict = inference(model)

    def body(carry, x):
        return carry, predict(x)

    FRAMEWORK.lax.scan(body, 0, X[None])
    with refused(tap(model)):
        model(X)
        FRAMEWORK.lax.scan(body, 0, X[None])


@pytest.mark.quick
@compiling_backends
def test_a_function_that_was_compiled_ahead_of_time_is_refused_if_it_runs_the_model():
    def compiled(function):
        if BACKEND == "jax":
            return JIT(function).lower(x).compile()
        return JIT(function).get_concrete_function(x)

    model, x = classifier(), ops.array(X)
    other = keras.Sequential([keras.Input((5,)), layers.Dense(1)])
    predict, unrelated = compiled(inference(model)), compiled(inference(other))
    with tap(model) as queue:
        model(X)
        unrelated(x)
    assert len(list(queue)) == 1
    with refused(tap(model), "ahead of time"):
        model(X)
        outputs = predict(x)
    close(outputs, forward(WEIGHTS, X)["classes"])


@compiling_backends
def test_later_taps_do_not_trace_an_unrelated_function_again():
    model, traces = classifier(), []
    double = JIT(lambda x: traces.append(1) or 2 * x)
    double(X)
    for _ in range(3):
        with tap(model, "hidden") as queue:
            model(double(X))
            probe(model, double(X))
        close(queue.dequeue()["hidden"][0], forward(WEIGHTS, 2 * X)["hidden"])
    double(X)
    assert len(traces) == 2


@pytest.mark.parametrize("jit", [None, JIT] if JIT else [None])
def test_a_step_that_is_recorded_for_another_model_only_is_refused(jit):
    model = classifier()
    first = keras.Sequential([keras.Input((5,)), layers.Rescaling(1.0)])
    step = recorded(first, jit=jit)(lambda x: model(first(x)))
    with tap(first):
        step(X)
        with refused(tap(model), "other models"):
            model(X)
            step(X)


def test_an_unwrapped_fit_is_refused_by_a_queue_that_keeps_only_training():
    queue = OutfeedQueue(phases="train")
    hidden = Outfeed(queue, name="fed")
    classifier(hidden).train_on_batch(*BATCH)
    with refused(contextlib.nullcontext(queue), "OutfeedCallback"):
        classifier(layers.Lambda(lambda x: hidden(x), lambda shape: shape)).train_on_batch(*BATCH)


@pytest.mark.quick
@pytest.mark.parametrize("options", [{"gradients": True}, {"phases": "train"}], ids=str)
def test_an_eager_loop_beside_recorded_steps_is_refused(options):
    model = classifier()
    seen, _ = trainer(model, recorded(model))
    step, _ = trainer(model, undecorated)
    with refused(tap(model, "hidden", **options)):
        seen(*BATCH)
        step(*BATCH)
        seen(*BATCH)
        model.set_weights(WEIGHTS)


@pytest.mark.backends("tensorflow", "torch")
def test_an_eager_loop_gives_calls_and_is_refused_if_gradients_are_wanted():
    model = classifier()
    step, _ = trainer(model, undecorated)
    with tap(model, "hidden") as queue:
        step(*BATCH)
    close(queue.dequeue()["hidden"][0], replay()[0][0]["hidden"])
    with refused(tap(model, gradients=True)):
        step(*BATCH)


@pytest.mark.backends("tensorflow", "torch")
def test_a_backward_pass_that_only_looks_is_not_taken_for_training():
    def look(batch, logs):
        gradients_of(lambda: ops.sum(model(X) ** 2), model)

    model = classifier()
    with tap(model, gradients=True, phases="train") as queue:
        fit(model, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=look)])
    all_close(queue.dequeue()["hidden_grad"], [step["hidden_grad"] for step in replay()[0]])


@pytest.mark.backends("tensorflow", "torch")
def test_an_update_outside_the_steps_is_refused_if_weights_are_wanted():
    model = classifier()
    seen, _ = trainer(model, recorded(model))
    ones = [ops.ones(weight.shape) for weight in model.trainable_weights]
    update = (JIT or undecorated)(lambda: model.optimizer.apply(ones))
    update()
    with refused(tap(model, weights=True), "`weights=True` has no record"):
        seen(*BATCH)
        update()


@pytest.mark.backends("torch")
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo hides it, unless it is an error.
def test_a_model_that_torch_compiled_before_the_tap_is_recorded():
    if FRAMEWORK.__version__ < "2.7":
        pytest.skip("torch 2.6 cannot compile Keras's own training step")
    model, x = classifier(), ops.array(X)
    loss = FRAMEWORK.compile(lambda x: model(x).square().sum(), backend="aot_eager")
    loss(x).backward()
    for _ in range(2):
        with tap(model, "hidden") as queue:
            loss(x).backward()
        loss(x).backward()
        (record,) = queue
        close(record["hidden"], forward(WEIGHTS, X)["hidden"])


@one_backend
@pytest.mark.parametrize("when", ["between the runs", "at the end"])
def test_a_callback_with_sinks_raises_for_what_they_lack(when, tmp_path):
    model = classifier()
    ones = [ops.ones(weight.shape) for weight in model.trainable_weights]

    def train():
        with tap(model, weights=True) as queue:
            callback = OutfeedCallback(queue, sinks=NpzSink(tmp_path), verbose=False)
            fit(model, callbacks=[callback])
            model.optimizer.apply(ones)
            if when == "between the runs":
                fit(model, callbacks=[callback])

    with pytest.warns(OutfeedWarning), pytest.raises(OutfeedError, match="lack some records"):
        train()
    assert [record.step for record in read_npz(tmp_path)] == [0, 1, 2]
