"""Steps with several backward passes, loss scales and sub-models."""

import contextlib

import keras
import pytest
from keras import layers, ops

from outfeed_layers import OutfeedError, OutfeedWarning, recorded, tap

from ..support import BACKEND, FRAMEWORK, JIT, X, close

TARGET = X[:, :2]


def gradients_of(loss_of, layer):
    """The gradients of the layer's weights for `loss_of()`, on any backend."""
    weights = layer.trainable_weights
    if BACKEND == "tensorflow":
        with FRAMEWORK.GradientTape() as tape:
            loss = loss_of()
        return tape.gradient(loss, weights)
    if BACKEND == "torch":
        return FRAMEWORK.autograd.grad(loss_of(), [weight.value for weight in weights])

    def stateless(values):
        with keras.StatelessScope(state_mapping=list(zip(weights, values, strict=True))):
            return loss_of()

    return FRAMEWORK.grad(stateless)([weight.value for weight in weights])


def error_of(output):
    return ops.mean(ops.square(ops.subtract(output, TARGET)))


def expected_gradient(output):
    return 2 * (output - TARGET) / TARGET.size


def scaler(scale):
    return keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), scale)


def parts(*names):
    dense = [layers.Dense(2, name=name) for name in names]
    inputs = keras.Input((5,))
    return keras.Model(inputs, [layer(inputs) for layer in dense]), dense


@pytest.mark.quick
def test_each_backward_pass_has_its_own_loss_scale():
    model, dense = parts("large", "none", "small", "fixed")
    fixed = keras.optimizers.SGD(loss_scale_factor=8.0)
    optimizers = [scaler(2.0**15), keras.optimizers.SGD(), scaler(2.0**10), fixed]

    @recorded(model, jit=JIT)
    def step(x):
        return [
            gradients_of(lambda o=optimizer, f=layer: o.scale_loss(error_of(f(x))), layer)
            for optimizer, layer in zip(optimizers, dense, strict=True)
        ]

    with tap(model, gradients=True) as queue:
        step(X)
    (record,) = queue
    assert record.loss_scale == 2**15
    for layer in dense:
        close(record[f"{layer.name}_grad"], expected_gradient(record[layer.name]))


@pytest.mark.backends("torch", "tensorflow")
def test_losses_may_all_be_scaled_before_the_first_backward_pass():
    class Two(keras.Model):
        def __init__(self):
            super().__init__()
            self.net, self.dense = parts("a", "b")
            self.optimizers, self.built = [scaler(2.0**15), scaler(2.0**10)], True

        def call(self, x):
            return self.net(x)

        def train_step(self, data):
            on_torch = BACKEND == "torch"
            with contextlib.nullcontext() if on_torch else FRAMEWORK.GradientTape(True) as tape:
                pairs = zip(self.optimizers, self(data[0]), strict=True)
                losses = [optimizer.scale_loss(error_of(output)) for optimizer, output in pairs]
            for loss, layer in zip(losses, self.dense, strict=True):
                loss.backward() if on_torch else tape.gradient(loss, layer.trainable_weights)
            return {"loss": ops.stop_gradient(losses[0])}

    model = Two()
    model.compile()
    with tap(model, layers.Dense, gradients=True) as queue:
        model.train_on_batch(X, TARGET)
    (record,) = queue
    for name in "ab":
        close(record[f"{name}_grad"], expected_gradient(record[name]))


def test_a_gradient_with_two_scales_in_it_is_refused():
    model, (dense,) = parts("dense")
    first, second = scaler(4.0), scaler(8.0)

    def both():
        loss = error_of(model(X))
        return first.scale_loss(loss) + second.scale_loss(loss)

    with pytest.raises(OutfeedError, match="no single loss scale"), tap(model, gradients=True):
        recorded(model)(gradients_of)(both, dense)


@pytest.mark.backends("tensorflow")
def test_weights_that_are_updated_in_a_branch_are_refused():
    model, (dense,) = parts("dense")
    optimizer = keras.optimizers.SGD()
    optimizer.build(dense.weights)

    def update(gradients):
        optimizer.apply(gradients, dense.weights)
        return 0

    @recorded(model, jit=JIT)
    def step(x):
        gradients = gradients_of(lambda: error_of(model(x)), dense)
        ops.cond(x[0, 0] > 0, lambda: update(gradients), lambda: 0)

    with pytest.raises(OutfeedError, match="leave out `weights=True`"), tap(model, weights=True):
        step(X)


@pytest.mark.backends("tensorflow")
def test_a_step_may_call_the_optimizer_of_a_compiled_model_twice():
    model, (dense,) = parts("dense")
    model.compile("sgd", "mse")
    model.optimizer.build(dense.weights)

    @recorded(model)
    def step():
        for _ in range(2):
            model.optimizer.apply(gradients_of(lambda: error_of(model(X)), dense))

    with tap(model) as queue:
        step()
    (record,) = queue
    assert list(record) == ["dense", "dense#2"]


def test_a_scale_that_the_step_multiplies_in_itself_is_divided_out():
    model, (dense,) = parts("dense")
    optimizer = scaler(4.0)
    with tap(model, gradients=True) as queue:
        recorded(model)(gradients_of)(lambda: error_of(model(X)) * optimizer.scale_loss(1.0), dense)
    (record,) = queue
    close(record["dense_grad"], expected_gradient(record["dense"]))


@pytest.mark.quick
def test_a_gradient_that_was_never_computed_is_absent_and_reported():
    model, (teacher, head) = parts("teacher", "head")

    @recorded(model, jit=JIT)
    def step(x):
        taught = teacher(x)
        return gradients_of(lambda: error_of(head(x) + taught), head)

    with (
        pytest.warns(OutfeedWarning, match="no gradient for 'teacher'"),
        tap(model, gradients=True) as queue,
    ):
        step(X)
    (record,) = queue
    assert record.gradients == {"head_grad"}
    close(record["head_grad"], expected_gradient(record["head"] + record["teacher"]))


@pytest.mark.backends("jax")
@pytest.mark.quick
def test_a_jax_step_may_call_sub_models():
    class Gan(keras.Model):
        def __init__(self):
            super().__init__()
            self.critic = keras.Sequential([keras.Input((5,)), layers.Dense(2, name="score")])
            self.maker = keras.Sequential([keras.Input((5,)), layers.Dense(5, name="fake")])
            self.built = True

        def call(self, x):
            return self.critic(x)

        def train_step(self, state, data):
            weights = state[0]

            def loss(maker):
                fake, _ = self.maker.stateless_call(maker, [], data[0])
                return error_of(self.critic.stateless_call(weights[:2], [], fake)[0])

            self.maker.stateless_call(weights[2:], [], -data[0])
            return {"loss": FRAMEWORK.value_and_grad(loss)(weights[2:])[0]}, state

    model = Gan()
    model.compile("sgd")
    warned = pytest.warns(OutfeedWarning, match="no gradient for 'fake', because")
    with warned, tap(model, layers.Dense, gradients=True) as queue:
        model.fit(X, TARGET, shuffle=False, verbose=0)
    (record,) = queue
    close(record["fake#2_grad"], expected_gradient(record["score"]) @ model.get_weights()[0].T)
