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
def test_a_tap_does_not_run_the_python_of_an_unrelated_function_again():
    model, traces = classifier(), []
    double = JIT(lambda x: traces.append(1) or 2 * x)
    double(X)
    for _ in range(3):
        with tap(model, "hidden") as queue:
            model(double(X))
            probe(model, double(X))
        close(queue.dequeue()["hidden"][0], forward(WEIGHTS, 2 * X)["hidden"])
    double(X)
    assert len(traces) == 1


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
def test_a_gap_stops_no_run_and_the_reader_of_the_shards_is_refused(when, tmp_path):
    model = classifier()
    ones = [ops.ones(weight.shape) for weight in model.trainable_weights]
    with pytest.warns(OutfeedWarning), tap(model, weights=True) as queue:  # noqa: PT031
        callback = OutfeedCallback(queue, sinks=NpzSink(tmp_path), verbose=False)
        fit(model, callbacks=[callback])
        model.optimizer.apply(ones)
        if when == "between the runs":
            fit(model, callbacks=[callback])
    for path in (tmp_path, tmp_path / "shard-000000.npz"):
        with pytest.raises(OutfeedError, match=r"incomplete.*An optimizer updated.*allow_gaps"):
            read_npz(path)
    steps = [record.step for record in read_npz(tmp_path, allow_gaps=True)]
    assert steps == list(range(3 if when == "at the end" else 6))


@compiling_backends
@pytest.mark.parametrize("phases", [None, "train", ("train", "call")], ids=str)
def test_a_compiled_sampler_in_a_callback_is_refused_only_if_calls_were_asked_for(phases):
    model = classifier()
    sample = JIT(
        lambda x: model.stateless_call(WEIGHTS, [], x)[0] if BACKEND == "jax" else model(x)
    )
    sample(X)
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: sample(X))
    warns = contextlib.nullcontext() if phases == "train" else pytest.warns(OutfeedWarning)
    with warns, tap(model, gradients=True, phases=phases) as queue:
        fit(model, callbacks=[callback])
    if phases is None:
        assert "A callback ran the model" in queue.left_out[0]
    elif "call" in phases:
        with pytest.raises(OutfeedError, match="incomplete"):
            queue.dequeue()
    all_close(queue.dequeue()["hidden_grad"], [step["hidden_grad"] for step in replay()[0]])


@compiling_backends
def test_a_compiled_function_that_trains_in_a_callback_is_refused():
    model = classifier()
    step, _ = trainer(model, JIT)
    callback = keras.callbacks.LambdaCallback(on_train_begin=lambda logs: step(*BATCH))
    with refused(tap(model), "was trained"):
        fit(model, callbacks=[callback])


@pytest.mark.quick
@compiling_backends
@pytest.mark.parametrize("later", [{"factor": 3.0}, {}], ids=["changed", "gone"])
def test_a_function_computes_what_it_was_traced_with(later):
    model, twin, settings = classifier(), classifier(), {"factor": 2.0}
    teach = inference(twin)
    before, inside = (JIT(lambda x: settings["factor"] * teach(x)) for _ in range(2))
    before(X)
    with tap(model, phases="train"):
        inside(X)
        settings = later
        outputs = [before(X), inside(X)]
    for each in [*outputs, before(X), inside(X)]:
        close(each, 2 * forward(WEIGHTS, X)["classes"])


@compiling_backends
def test_a_function_that_runs_the_model_and_cannot_be_traced_again_is_refused():
    model = classifier()
    once = [inference(model)]
    predict = JIT(lambda x: once[0](x))
    predict(X)
    once.clear()
    with refused(tap(model), "ahead of time"):
        model(X)
        close(predict(X), forward(WEIGHTS, X)["classes"])


@pytest.mark.quick
@pytest.mark.backends("jax")
def test_a_function_is_not_compiled_again_from_a_constant_that_is_gone():
    constant = ops.ones(7)
    double = JIT(lambda x: 2 * x * constant)
    double(1.0)
    constant.delete()
    with tap(classifier()):
        close(double(1.0), np.full(7, 2))


@pytest.mark.backends("jax")
def test_a_single_layer_in_a_function_that_was_traced_earlier_is_refused():
    model = classifier()
    hidden = JIT(lambda x: model.get_layer("hidden").stateless_call(WEIGHTS[:2], [], x)[0])
    hidden(X)
    with refused(tap(model)):
        model(X)
        hidden(X)


@pytest.mark.quick
@pytest.mark.backends("jax")
@pytest.mark.parametrize("outer", [undecorated, JIT], ids=["eager", "jit"])
def test_a_function_that_is_first_called_and_then_differentiated_is_refused(outer):
    model = classifier()
    seen, _ = trainer(model, recorded(model, jit=JIT))
    loss = JIT(lambda weights: model.stateless_call(weights, [], X)[0][0, 0])
    with refused(tap(model, phases="train"), "was trained") as queue:
        seen(*BATCH)
        loss(WEIGHTS)
        assert not queue.left_out
        outer(FRAMEWORK.grad(loss))(WEIGHTS)


@pytest.mark.quick
@pytest.mark.backends("tensorflow")
def test_a_pipeline_that_was_built_earlier_is_refused_if_it_runs_the_model():
    def pipeline(model):
        data = FRAMEWORK.data.Dataset.from_tensors(X)
        return data.map(lambda x: (x, ops.argmax(model(x), 1))).repeat(2).prefetch(1)

    model = classifier()
    own, twins = pipeline(model), pipeline(classifier())
    begun = iter(own)
    with tap(model) as queue:
        model.evaluate(twins, verbose=0)
    assert len(list(queue)) == 2
    with tap(model, phases="evaluate") as queue:
        model.evaluate(own, verbose=0)
    assert len(list(queue)) == 2
    with refused(tap(model), "tf.data"):
        model.evaluate(own, verbose=0)
    with refused(tap(model), "tf.data"):
        model(X)
        next(begun)


@pytest.mark.backends("tensorflow")
def test_a_pipeline_that_shares_a_layer_without_weights_is_refused_if_that_layer_is_tapped():
    model = classifier()
    data = FRAMEWORK.data.Dataset.from_tensors(X).map(model.get_layer("doubled"))
    with tap(model, "hidden") as queue:
        model.predict(data, verbose=0)
    close(queue.dequeue()["hidden"][0], forward(WEIGHTS, 2 * X)["hidden"])
    with refused(tap(model), "tf.data"):
        model.predict(data, verbose=0)


@pytest.mark.quick
@pytest.mark.backends("torch")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.torch.jit.trace")
@pytest.mark.filterwarnings("ignore::UserWarning:torch")  # torch 2.6 warns when it exports.
@pytest.mark.parametrize("kind", ["module", "function", "export"])
def test_a_graph_that_holds_the_weights_of_the_model_is_refused(kind):
    def graph_of(model):
        if kind == "export":
            return FRAMEWORK.export.export(model, (x,), strict=False).module()
        if kind == "module":
            return FRAMEWORK.jit.trace(model, x)
        model.trainable = False
        return FRAMEWORK.jit.trace(lambda x: model(x), x)

    model, x = classifier(), ops.array(X)
    own, twins = graph_of(model), graph_of(classifier())
    with tap(model) as queue:
        model(X)
        twins(x)
    assert len(list(queue)) == 1
    with refused(tap(model), "TorchScript"):
        model(X)
        close(own(x).detach(), forward(WEIGHTS, X)["classes"])
