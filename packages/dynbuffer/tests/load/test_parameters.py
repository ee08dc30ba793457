import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dynbuffer
from dynbuffer import DynamicBufferModule, make_dynamic

pytestmark = pytest.mark.quick
SAVED = torch.arange(6.0).view(2, 3)


class Splats(DynamicBufferModule):
    dynamic_parameters = ("means",)

    def __init__(self, count=1):
        super().__init__()
        self.means = nn.Parameter(torch.ones(count, 3))
        self.scale = nn.Parameter(torch.ones(3))


def plain(count=1):
    parameters = nn.ParameterDict({"means": torch.ones(count, 3), "scale": torch.ones(3)})
    return pickle.loads(pickle.dumps(make_dynamic(parameters, parameters="means")))


def step(model, optimizer):
    optimizer.zero_grad()
    loss = (model.means.cumsum(0) * model.scale).sin().sum()
    loss.backward()
    optimizer.step()
    return loss


@pytest.mark.parametrize("build", [Splats, plain])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.Adagrad])
@pytest.mark.parametrize("used", [False, True])
def test_a_resumed_run_equals_an_uninterrupted_one(build, kind, used):
    whole = build(5)
    resumed = build()
    first = kind(whole.parameters(), lr=0.1)
    second = kind(resumed.parameters(), lr=0.1)
    step(whole, first)
    losses = [step(resumed, second)] if used else []  # A training loop keeps its last loss.
    resumed.load_state_dict(whole.state_dict())
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for _ in range(3):
        losses += step(whole, first), step(resumed, second)
    assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("assign", [False, True])
def test_every_way_of_loading_gives_a_trainable_parameter(swap_mode, assign):
    model = Splats()
    model.load_state_dict({"means": SAVED, "scale": SAVED[0]}, assign=assign)
    model.means.square().sum().backward()
    assert_close(model.means.grad, 2 * SAVED)


def test_a_failed_load_restores_the_shape_and_the_gradient():
    model = Splats()
    means = model.means
    means.sum().backward()
    with pytest.raises(RuntimeError, match="size mismatch for scale"):
        dynbuffer.load_state_dict(model, {"means": SAVED, "scale": torch.ones(4)})
    assert model.means is means
    assert means.tolist() == means.grad.tolist() == [[1, 1, 1]]


def test_a_placeholder_takes_the_saved_dtype():
    model = Splats()
    model.means = None
    with pytest.raises(RuntimeError, match=r'"means".*Start it as nn.Parameter'):
        model.load_state_dict({"means": SAVED, "scale": SAVED[0]})
    model.means = nn.Parameter(torch.empty(0))
    model.load_state_dict({"means": SAVED.double(), "scale": SAVED[0]})
    assert_close(model.means, SAVED.double())
    assert model.means.requires_grad


@pytest.mark.parametrize("keys", [["0.weight", "1.weight"], ["0.weight"], ["1.weight"]])
def test_a_tied_vocabulary_grows_and_stays_tied(keys):
    model = nn.Sequential(nn.Embedding(1, 3), nn.Linear(3, 1, bias=False))
    model[1].weight = model[0].weight
    make_dynamic(model, parameters=["0.weight", "1.weight"])
    model.load_state_dict(dict.fromkeys(keys, SAVED), strict=False)
    assert model[1].weight is model[0].weight
    assert model[0].num_embeddings == model[1].out_features == 2


def test_a_wrong_name_is_refused():
    with pytest.raises(ValueError, match=r"No parameter.*'mean'"):
        make_dynamic(Splats(), parameters=["mean"])
    model = Splats()
    model.dynamic_parameters = "mean"
    with pytest.raises(RuntimeError, match="listed as dynamic, but is no parameter"):
        model.load_state_dict(model.state_dict())


@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_an_optimizer_with_state_of_the_old_shape_is_stopped(options):
    model = Splats()
    optimizer = torch.optim.Adam(model.parameters(), **options)
    step(model, optimizer)
    model.load_state_dict(Splats(400).state_dict())
    with pytest.raises(
        RuntimeError, match=r"\(400, 3\), but Adam still has state of shape \(1, 3\)"
    ):
        step(model, optimizer)
    assert model.means.eq(1).all()
