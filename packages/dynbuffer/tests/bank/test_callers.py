from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from dynbuffer import MemoryBank


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(1, 1)
        self.bank = MemoryBank()

    def forward(self, x):
        self.bank.append(x)
        return self.linear(x).square().sum()


@pytest.mark.parametrize(
    "trace",
    [
        torch.fx.symbolic_trace,
        pytest.param(
            lambda model: torch.jit.trace(model, torch.ones(2, 1)),
            marks=pytest.mark.skipif(
                not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript"
            ),
        ),
    ],
)
def test_a_trace_that_appends_is_refused(trace):
    model = Model()
    with pytest.raises(RuntimeError, match=r"cannot append.*model\.eval"):
        trace(model)
    assert len(model.bank) == 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_never_appends_twice(reentrant):
    model = Model()
    x = torch.ones(2, 1, requires_grad=True)
    loss = checkpoint(model, x, use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match=r"twice.*outside"):
        loss.backward()
    assert_close(model.bank.rows, x)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("then", ["nothing", "read", "save", "another pass", "keep", "thread"])
def test_activation_checkpointing_refuses_to_reread_a_changed_bank(reentrant, then):
    bank = MemoryBank(max_rows=2)
    x = torch.ones(2, requires_grad=True)
    bank.append(torch.tensor([2.0, 3.0]))

    def loss():
        return checkpoint(lambda x: x @ bank.rows, x, use_reentrant=reentrant)

    loss().backward()
    assert x.grad.tolist() == [2, 3]
    pending = loss()
    if then == "thread":
        with ThreadPoolExecutor() as pool:
            pool.submit(bank.append, torch.tensor([4.0])).result()
    elif then == "keep":
        bank.keep([1, 0])
    else:
        bank.append(torch.tensor([4.0]))
    if then in ("read", "keep", "thread"):
        bank.rows.std()
    elif then == "save":
        bank.state_dict()
    elif then == "another pass":
        loss().backward()
    with pytest.raises(RuntimeError, match=r"gradients would be wrong.*as an argument"):
        pending.backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_backward_hook_may_append_also_under_activation_checkpointing(reentrant):
    bank = MemoryBank()

    def function(x):
        doubled = x * 2
        if doubled.requires_grad:
            doubled.register_hook(bank.append)
        return doubled.square().sum()

    checkpoint(function, torch.ones(3, requires_grad=True), use_reentrant=reentrant).backward()
    assert bank.rows.tolist() == [4, 4, 4]


def test_functional_call_keeps_appended_rows_or_refuses():
    model = Model()
    x = torch.ones(2, 1)
    for _ in range(2):
        torch.func.functional_call(
            model, dict([*model.named_parameters(), *model.named_buffers()]), x
        )
    assert len(model.bank) == 4
    with pytest.raises(RuntimeError, match="Leave the bank's keys out"):
        torch.func.functional_call(model, model.state_dict(), x)
    model.forward = lambda: model.bank.rows.sum()
    assert torch.func.functional_call(model, {"bank.rows": torch.ones(9, 1)}, ()) == 9
    assert model() == 4


def test_an_append_to_a_data_parallel_replica_is_refused():
    with pytest.raises(RuntimeError, match="DataParallel discards"):
        MemoryBank()._replicate_for_data_parallel().append(torch.ones(1))


class Reader(Model):
    def forward(self, x):
        return self.linear(x) + self.bank.rows.sum()


def test_an_ensemble_never_reads_the_bank_of_its_base_model():
    models = [Reader(), Reader()]
    x = torch.ones(1)
    for value, model in enumerate(models):
        model.bank.append(x * value)

    def call(*state):
        return torch.func.functional_call(models[0], state, x)

    with pytest.raises(RuntimeError, match="buffers of another model"):
        torch.vmap(call)(*torch.func.stack_module_state(models))
    states = [model.state_dict() for model in models]
    stacked = {key: torch.stack([state[key] for state in states]) for key in states[0]}
    assert_close(torch.vmap(call)(stacked), torch.stack([model(x) for model in models]))
    models[1].bank.append(x)
    with pytest.raises(RuntimeError, match="buffers of another model"):
        call(dict(models[1].named_buffers()))


def test_a_transform_may_be_the_first_to_read_a_bank():
    bank = MemoryBank()
    bank.append(torch.tensor([2.0, 3.0]))
    gradients = torch.vmap(torch.func.grad(lambda x: x @ bank.rows))(torch.ones(3, 2))
    assert gradients.tolist() == [[2, 3]] * 3
    bank.append(torch.ones(1))
    assert bank.rows.tolist() == [2, 3, 1]


@pytest.mark.parametrize("column", ["rows", "scores"])
@pytest.mark.parametrize("value", [1.0, torch.nan, torch.inf])
def test_a_check_of_the_buffers_finds_a_banks_nan_and_infinity(column, value):
    model = nn.Sequential(MemoryBank(), MemoryBank())
    model[0].append(torch.ones(2, dtype=torch.int64))
    model[1].append(torch.ones(2, 3), scores=torch.ones(2), labels=torch.arange(2))
    model[1][column][1] = value
    for check in torch.isnan, torch.Tensor.isinf, lambda tensor: ~tensor.isfinite():
        assert any(check(each).any() for each in model.buffers()) == check(torch.tensor(value))
