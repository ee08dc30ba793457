"""On a GPU, where statistics are taken inside the step and the backward pass may have a thread."""

import importlib

import keras
import numpy as np
import pytest

from outfeed_layers import (
    HealthCheck,
    NpzSink,
    OutfeedCallback,
    OutfeedError,
    OutfeedWarning,
    Statistics,
    probe,
    read_npz,
    recorded,
    tap,
)

from . import support
from .test_loop import trainer


def has_gpu():
    framework = importlib.import_module(backend := keras.backend.backend())
    if backend == "torch":
        return framework.cuda.is_available()
    if backend == "jax":
        return framework.default_backend() == "gpu"
    return bool(framework.config.list_physical_devices("GPU"))


pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not has_gpu(), reason="needs an NVIDIA GPU")]

X = np.random.default_rng(0).normal(size=(128, 16)).astype("float32")
Y = X[:, :2].copy()


def regressor(bias=0.0, **options):
    start = keras.initializers.Constant(bias)
    hidden = keras.layers.Dense(64, "relu", bias_initializer=start, name="hidden")
    model = keras.Sequential([keras.Input((16,)), hidden, keras.layers.Dense(2, name="out")])
    model.compile("sgd", "mse", **options)
    return model


def fit(model, x=X, **options):
    return model.fit(x, Y, batch_size=32, shuffle=False, verbose=0, **options)


def close(actual, expected):
    """Wide enough for TF32 products and half precision."""
    actual = np.asarray(actual, "float32")
    np.testing.assert_allclose(actual, expected, atol=0.02 * np.abs(expected).max())


@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_values_gradients_and_weights_agree_with_numpy(policy):
    keras.mixed_precision.set_global_policy(policy)
    try:
        model = regressor()
    finally:
        keras.mixed_precision.set_global_policy("float32")
    first, _, second, _ = model.get_weights()
    looked = probe(model, X[:32], Y[:32])
    with tap(model, gradients=True, weights=True) as queue:
        fit(model)
    record, hidden = next(iter(queue)), np.maximum(X[:32] @ first, 0)
    assert record["hidden"].dtype.name == policy.removeprefix("mixed_")
    at_output = (hidden @ second - Y[:32]) / 32
    for each in (record, looked):
        close(each["hidden"], hidden)
        close(each["hidden_grad"], at_output @ second.T)
    close(record["out/kernel_grad"], hidden.T @ at_output)


def test_statistics_from_the_device_are_those_of_the_values():
    model = regressor()
    with tap(model, gradients=True) as full, tap(model, gradients=True, statistics=True) as reduced:
        fit(model)
    for values, summaries in zip(full, reduced, strict=True):
        for name, summary in summaries.items():
            expected = Statistics.of(values[name])
            assert summary.unit_nonzeros == expected.unit_nonzeros
            assert summary.histogram == expected.histogram
            assert summary.std == pytest.approx(expected.std, rel=1e-4)


def test_sampled_training_ends_with_the_untapped_weights():
    untapped, model = regressor(), regressor()
    model.set_weights(untapped.get_weights())
    fit(untapped, epochs=4)
    fit(model, epochs=4, callbacks=[HealthCheck(verbose=False)])
    for weight, expected in zip(model.get_weights(), untapped.get_weights(), strict=True):
        np.testing.assert_allclose(weight, expected, atol=1e-4)


def test_dead_units_and_bad_data_are_found():
    check = HealthCheck(verbose=False)
    fit(regressor(bias=-50.0), callbacks=[check])
    (cause,) = check.findings
    assert (cause.kind, cause.layer) == ("initializer", "hidden")
    assert "dead_units" in [symptom.kind for symptom in cause.symptoms]

    model, x = regressor(), X.copy()
    x[40, 0] = np.inf
    with tap(model, gradients=True, statistics=True) as queue:
        callback = OutfeedCallback(queue, stop_on_nan=True, verbose=False)
        fit(model, x, callbacks=[callback])
    assert (callback.non_finite.step, callback.non_finite.in_data) == (1, ("x",))


def agree_with_the_replay(records):
    steps, _ = support.replay()
    for number, (record, step) in enumerate(zip(records, steps, strict=True)):
        assert record.step == number
        for name in ("hidden", "hidden_grad", "doubled_grad"):
            close(record[name], step[name])


@pytest.mark.filterwarnings("ignore:The .grad attribute", "ignore:TensorFloat32")
@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_compiled_steps_reach_a_sink_in_order(steps_per_execution, tmp_path):
    compiles = support.BACKEND != "torch" or steps_per_execution == 1
    model = support.classifier(jit_compile=compiles, steps_per_execution=steps_per_execution)
    with tap(model, gradients=True) as queue:
        callback = OutfeedCallback(queue, sinks=[NpzSink(tmp_path)], verbose=False)
        support.fit(model, callbacks=[callback])
    agree_with_the_replay(read_npz(tmp_path))


def test_a_loop_of_the_users_own():
    model = support.classifier()
    step, _ = trainer(model, recorded(model, jit=support.JIT))
    with tap(model, gradients=True, weights=True) as queue:
        for x, y in zip(support.batches(support.X), support.batches(support.Y), strict=True):
            step(x, y)
    agree_with_the_replay(queue)


def test_a_loop_that_the_tap_cannot_record_is_refused():
    model = support.classifier()
    seen, _ = trainer(model, recorded(model, jit=support.JIT))
    step, _ = trainer(model, support.JIT or (lambda function: function))
    step(support.X, support.Y)
    with pytest.warns(OutfeedWarning), tap(model, gradients=True) as queue:  # noqa: PT031
        seen(support.X, support.Y)
        step(support.X, support.Y)
    with pytest.raises(OutfeedError, match=r"incomplete.*@recorded"):
        queue.dequeue()


def test_a_block_that_the_backward_pass_computes_again_is_recorded_once():
    with keras.RematScope(mode="full"):
        again = keras.layers.Rescaling(1.0, name="again")
    model = support.classifier(again)
    with tap(model, gradients=True) as queue:
        support.fit(model)
    records = list(queue)
    agree_with_the_replay(records)
    for record in records:
        assert [name for name in record if "again" in name] == ["again", "again_grad"]


def test_large_gradients_keep_their_values_while_training_goes_on():
    x = np.random.default_rng(0).normal(size=(4096, 16)).astype("float32")
    model = regressor()
    first, _, second, _ = model.get_weights()
    with tap(model, "hidden", gradients=True) as queue:
        model.fit(x, x[:, :2], batch_size=2048, epochs=4, shuffle=False, verbose=0)
    at_output = (np.maximum(x[:2048] @ first, 0) @ second - x[:2048, :2]) / 2048
    close(next(iter(queue))["hidden_grad"], at_output @ second.T)


@pytest.mark.parametrize("causal", [False, True])
def test_the_map_of_a_fused_attention_explains_its_output(causal):
    tokens = keras.Input((8, 16))
    attention = keras.layers.MultiHeadAttention(2, 16, use_bias=False, name="attention")
    model = keras.Model(tokens, attention(tokens, tokens, use_causal_mask=causal))
    x = X.reshape(16, 8, 16)
    record = probe(model, x, filters=keras.layers.Softmax)
    _, weights, output = record.values()
    _, _, to_values, to_output = attention.get_weights()
    close(output, np.einsum("bhqk,bkd,dhv,hvo->bqo", weights, x, to_values, to_output))


@pytest.mark.backends("torch")
def test_the_replay_of_a_cuda_graph_is_refused():
    torch = support.FRAMEWORK
    model, x = support.classifier(), keras.ops.array(support.X)
    hidden = model.get_layer("hidden")
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        hidden(x)
        with torch.cuda.graph(graph):
            hidden(x)
    with pytest.warns(OutfeedWarning), tap(model) as queue:  # noqa: PT031
        model(x)
        graph.replay()
    with pytest.raises(OutfeedError, match=r"incomplete.*CUDA graph"):
        queue.dequeue()
