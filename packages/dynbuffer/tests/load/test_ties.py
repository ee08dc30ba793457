import gc
import weakref

import pytest
import torch
from torch import nn

from dynbuffer import DynamicBufferModule

pytestmark = pytest.mark.quick


def sharing(tensor, count=2):
    modules = nn.ModuleList(DynamicBufferModule() for _ in range(count))
    for module in modules:
        module.register_buffer("bank", tensor)
    return modules


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("size", [0, 2])
def test_sharers_get_their_own_banks_when_the_checkpoint_differs(assign, size):
    model = sharing(torch.zeros(size), 3)
    state = {"0.bank": torch.ones(2), "1.bank": torch.zeros(2), "2.bank": torch.ones(3)}
    model.load_state_dict(state, assign=assign)
    assert [m.bank.tolist() for m in model] == [[1, 1], [0, 0], [1, 1, 1]]


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    "saved",
    [torch.tensor([1.0, torch.nan]), torch.tensor(3), torch.eye(2).to_sparse(), torch.empty(0, 2)],
)
def test_tied_buffers_stay_tied_when_the_checkpoint_agrees(assign, saved, swap_mode):
    model = sharing(torch.empty(0), 3)
    model.load_state_dict({f"{i}.bank": saved.clone() for i in range(3)}, assign=assign)
    assert model[0].bank is model[1].bank is model[2].bank
    assert model[0].bank.shape == saved.shape


def test_a_tie_within_one_module_stays():
    (module,) = sharing(torch.empty(0), 1)
    module.register_buffer("twin", module.bank)
    module.load_state_dict({"bank": torch.ones(2), "twin": torch.ones(2)})
    assert module.twin is module.bank


def test_a_load_makes_no_new_ties():
    saved = torch.ones(2)
    placeholder = torch.empty(0)
    apart = nn.ModuleList([sharing(torch.empty(0), 1)[0] for _ in range(2)])
    apart.load_state_dict({"0.bank": saved, "1.bank": saved})
    assert apart[0].bank.data_ptr() != apart[1].bank.data_ptr()

    first, second = sharing(placeholder)
    first.load_state_dict({"bank": saved})
    second.load_state_dict({"bank": saved})
    assert first.bank.data_ptr() != second.bank.data_ptr()


@pytest.mark.parametrize("present", [0, 1, 2])
def test_a_twin_that_the_checkpoint_lacks_follows(present):
    model = sharing(torch.zeros(1), 3)
    result = model.load_state_dict({f"{present}.bank": torch.ones(4)}, strict=False)
    assert len(result.missing_keys) == 2
    assert model[0].bank is model[1].bank is model[2].bank
    assert model[0].bank.tolist() == [1] * 4


def test_sharing_an_empty_placeholder_is_no_reason_to_follow():
    model = sharing(torch.empty(0))
    model.load_state_dict({"0.bank": torch.ones(4)}, strict=False)
    assert model[1].bank.shape == (0,)


def test_a_module_used_twice_loads():
    (module,) = sharing(torch.empty(0), 1)
    nn.Sequential(module, module).load_state_dict(
        {"0.bank": torch.ones(2), "1.bank": torch.ones(2)}
    )
    assert module.bank.tolist() == [1, 1]


def test_a_load_keeps_nothing_alive():
    model = sharing(torch.zeros(2))
    watched = [weakref.ref(model[0]), weakref.ref(model[0].bank)]
    gc.disable()
    try:
        model.load_state_dict({"0.bank": torch.ones(3), "1.bank": torch.ones(3)})
        watched.append(weakref.ref(model[0].bank))
        del model
        assert [ref() for ref in watched] == [None] * 3
    finally:
        gc.enable()


def tied_to_fixed(tensor, dynamic):
    model = nn.ModuleList(DynamicBufferModule() if i == dynamic else nn.Module() for i in range(2))
    for module in model:
        module.register_buffer("bank", tensor)
    return model


@pytest.mark.parametrize("dynamic", [0, 1])
@pytest.mark.parametrize("present", [[0], [1], [0, 1]])
def test_a_tie_with_a_fixed_buffer_holds(dynamic, present):
    model = tied_to_fixed(torch.zeros(2), dynamic)
    for value in 1.0, 2.0:
        model.load_state_dict({f"{i}.bank": torch.full((2,), value) for i in present}, strict=False)
        assert model[0].bank is model[1].bank
        assert model[0].bank.tolist() == [value] * 2


@pytest.mark.parametrize("dynamic", [0, 1])
def test_a_fixed_buffer_keeps_its_own_value_and_is_never_left_stale(dynamic):
    model = tied_to_fixed(torch.zeros(2), dynamic)
    own = f"{dynamic}.bank"
    other = f"{1 - dynamic}.bank"
    with pytest.raises(RuntimeError, match=rf"tied to \['{other}'\]. Make those dynamic"):
        model.load_state_dict({own: torch.ones(3)}, strict=False)
    model.load_state_dict({own: torch.ones(3), other: torch.full((2,), 2.0)})
    assert (model.get_buffer(own).tolist(), model.get_buffer(other).tolist()) == ([1] * 3, [2] * 2)

    model = tied_to_fixed(torch.empty(0), dynamic)
    model.load_state_dict({own: torch.ones(3)}, strict=False)
    assert (len(model.get_buffer(own)), len(model.get_buffer(other))) == (3, 0)
