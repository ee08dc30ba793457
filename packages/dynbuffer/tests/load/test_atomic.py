import pytest
import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.testing import assert_close

from dynbuffer import DynamicBufferModule, MemoryBank, load_state_dict, make_dynamic

pytestmark = pytest.mark.quick


class Model(DynamicBufferModule):
    def __init__(self, rows):
        super().__init__()
        self.register_buffer("stats", torch.rand(rows))
        self.register_buffer("twin", self.stats)
        self.register_buffer("later", torch.rand(2) if rows > 2 else None)
        self.linear = nn.Linear(2, 2)
        self.norm = nn.BatchNorm1d(2)
        self.bank = MemoryBank(8, "reservoir", seed=rows)
        self.bank.append(self.norm(torch.rand(rows, 2)))
        self.notes = {"rows": rows}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes.update(state)


def frozen(model):
    state = model.state_dict()
    return {k: v.clone() if torch.is_tensor(v) else dict(v) for k, v in state.items()}


@pytest.mark.parametrize("assign", [False, True])
def test_a_failure_lists_every_key_and_changes_nothing(assign, swap_mode):
    model = Model(2)
    before = frozen(model)
    tensors = [*model.parameters(), *model.buffers()]
    addresses = [tensor.data_ptr() for tensor in tensors]
    state = Model(5).state_dict()
    state.update({"linear.bias": torch.ones(3), "later": "text", "surplus": torch.ones(1)})
    del state["norm.weight"]

    with pytest.raises(RuntimeError) as caught:
        load_state_dict(model, state, assign=assign)

    for key in "linear.bias", "later", "surplus", "norm.weight":
        assert key in str(caught.value)
    assert_close(frozen(model), before, rtol=0, atol=0)
    after = [*model.parameters(), *model.buffers()]
    assert list(map(id, after)) == list(map(id, tensors))
    assert [tensor.data_ptr() for tensor in after] == addresses
    assert model.later is None
    assert model.twin is model.stats
    assert all(type(p) is nn.Parameter and p.requires_grad for p in model.parameters())
    model.bank.append(torch.ones(1, 2))
    assert torch.equal(model.bank.rows[:2], before["bank.rows"])


def test_a_success_is_an_ordinary_load():
    model = Model(2)
    source = Model(5)
    weight = model.linear.weight
    result = load_state_dict(model, source.state_dict() | {"surplus": 1}, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == ([], ["surplus"])
    assert_close(frozen(model), frozen(source), rtol=0, atol=0)
    assert model.linear.weight is weight


def test_an_interrupt_in_a_hook_changes_nothing():
    def interrupt(module, _):
        module.flag = True
        raise KeyboardInterrupt

    model = Model(2)
    model.register_load_state_dict_post_hook(interrupt)
    before = frozen(model)
    with pytest.raises(KeyboardInterrupt):
        load_state_dict(model, Model(5).state_dict())
    assert_close(frozen(model), before, rtol=0, atol=0)
    assert not hasattr(model, "flag")


def test_lazy_modules_stay_lazy():
    model = make_dynamic(nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d()))
    state = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).state_dict()
    with pytest.raises(RuntimeError, match="surplus"):
        load_state_dict(model, state | {"surplus": 1})
    assert is_lazy(model[0].weight)
    assert is_lazy(model[1].running_mean)
    assert model(torch.ones(4, 7)).shape == (4, 2)


def test_a_meta_model_stays_on_meta(swap_mode):
    model = nn.Linear(2, 2, device="meta")
    with pytest.raises(RuntimeError, match="bias"):
        load_state_dict(model, {"weight": torch.ones(2, 2)}, assign=True)
    assert model.weight.is_meta
    assert type(model.weight) is nn.Parameter
    assert model.weight.requires_grad


def test_unusual_fixed_buffers_are_restored():
    model = nn.Module()
    with torch.inference_mode():
        model.register_buffer("inference", torch.zeros(2, 2))
    model.register_buffer("expanded", torch.zeros(1).expand(2, 2))
    model.register_buffer("sparse", torch.eye(2).to_sparse())
    before = frozen(model)
    state = {key: torch.ones(2, 2) for key in before} | {"sparse": torch.ones(2, 2).to_sparse()}
    with pytest.raises(RuntimeError, match="expanded"):
        load_state_dict(model, state)
    assert_close(frozen(model), before)


def test_a_module_that_resizes_in_place_is_restored():
    class Resizing(nn.Module):
        def _load_from_state_dict(self, state, *args):
            self.limits.resize_(state["limits"].shape)
            super()._load_from_state_dict(state, *args)

    for prepare in make_dynamic, lambda module: module:
        model = Resizing()
        model.register_buffer("limits", torch.ones(1))
        with pytest.raises(RuntimeError, match="surplus"):
            load_state_dict(prepare(model), {"limits": torch.zeros(3), "surplus": 1})
        assert model.limits.tolist() == [1]


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.parametrize("assign", [False, True])
def test_a_scripted_module_is_restored(assign):
    model = torch.jit.script(nn.BatchNorm1d(2))
    before = frozen(model)
    with pytest.raises(RuntimeError, match="surplus"):
        load_state_dict(
            model, {k: v + 1 for k, v in before.items()} | {"surplus": 1}, assign=assign
        )
    assert_close(frozen(model), before)


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match=r"dict-like.*str"):
        load_state_dict(nn.Module(), "model.pt")
    with pytest.raises(TypeError, match="got dict"):
        load_state_dict({}, nn.Module())
