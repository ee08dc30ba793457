"""`recorded`, on a step as each backend's users write it."""

import functools

import keras
import numpy as np
import pytest

from outfeed_layers import OutfeedError, OutfeedWarning, recorded, tap

from .support import (
    BACKEND,
    FRAMEWORK,
    JIT,
    X,
    Y,
    all_close,
    batches,
    classifier,
    close,
    compiling_backends,
    one_backend,
    replay,
)


def trainer(model, decorate):
    """A function that trains on one batch, and one that gives the weights."""
    optimizer, loss_of = model.optimizer, keras.losses.SparseCategoricalCrossentropy()
    weights = model.trainable_weights
    optimizer.build(weights)

    if BACKEND == "tensorflow":

        @decorate
        def step(x, y):
            with FRAMEWORK.GradientTape() as tape:
                loss = loss_of(y, model(x, training=True))
            optimizer.apply(tape.gradient(loss, weights), weights)
            if loss < 0:  # This needs AutoGraph, which must still convert the user's code.
                loss = -loss
            return loss

        return step, model.get_weights

    if BACKEND == "torch":

        @decorate
        def step(x, y):
            model.zero_grad()
            loss_of(y, model(x, training=True)).backward()
            with FRAMEWORK.no_grad():
                optimizer.apply([weight.value.grad for weight in weights], weights)

        return step, model.get_weights

    @decorate
    def pure(values, state, x, y):
        gradients = FRAMEWORK.grad(lambda v: loss_of(y, model.stateless_call(v, [], x)[0]))(values)
        return optimizer.stateless_apply(state, gradients, values)

    held = [[variable.value for variable in each] for each in (weights, optimizer.variables)]

    def step(x, y):
        held[:] = pure(*held, x, y)

    return step, lambda: held[0]


COMPILERS = {"eager": None}
if JIT:
    COMPILERS["compiled"] = JIT
if BACKEND == "tensorflow":
    COMPILERS["xla"] = functools.partial(JIT, jit_compile=True)


@pytest.mark.quick
@pytest.mark.parametrize("compiler", COMPILERS)
def test_records_equal_the_replay_though_the_step_ran_before_the_tap(compiler):
    model, (steps, weights) = classifier(), replay(epochs=3)
    step, trained = trainer(model, recorded(model, jit=COMPILERS[compiler]))

    def epoch():
        for x, y in zip(batches(X), batches(Y), strict=True):
            step(x, y)

    epoch()
    with tap(model, gradients=True, weights=True, every=2) as queue:
        epoch()
    epoch()
    records = list(queue)
    assert [(record.phase, record.step) for record in records] == [("train", 0), ("train", 2)]
    for record, values in zip(records, steps[3:6:2], strict=True):
        for name in ("hidden", "hidden_grad", "doubled_grad", "classes_grad"):
            close(record[name], values[name])
        close(record["hidden/kernel_grad"], values["net/hidden/kernel_grad"])
    all_close(trained(), weights)


@one_backend
def test_labels_and_weights_that_the_tap_cannot_see_are_reported():
    model = classifier()
    optimizer = FRAMEWORK.optim.SGD(model.parameters())

    @recorded(model)
    def step(x, y):
        queue.enqueue({"y": y})
        model(x).square().sum().backward()
        optimizer.step()

    with (
        pytest.warns(OutfeedWarning, match="no Keras optimizer"),
        tap(model, weights=True, batch=True) as queue,
    ):
        step(X, Y)
    with pytest.raises(OutfeedError, match=r"incomplete.*no Keras optimizer"):
        queue.dequeue()
    (record,) = queue
    all_close([record["x"], record["y"]], [X, Y])
    with pytest.warns(OutfeedWarning, match="records no 'y'"), tap(model, batch=True):
        recorded(model)(model.call)(keras.ops.array(X))


@compiling_backends
def test_misuse():
    model = classifier()
    with pytest.raises(OutfeedError, match="compiled already"):
        recorded(model)(JIT(lambda x: model(x)))
    with pytest.raises(TypeError, match="takes the Keras models"):
        recorded(np.sum)
    with pytest.raises(OutfeedError, match="`phase` must be"):
        recorded(model, phase="test")
