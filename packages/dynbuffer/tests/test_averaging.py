import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from dynbuffer import AveragedModel, DynamicBufferModule, MemoryBank, make_dynamic

pytestmark = pytest.mark.quick


class Model(DynamicBufferModule):
    dynamic_buffers = ("stats", "twin")

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1))
        self.register_buffer("stats", None)
        self.register_buffer("twin", None)
        self.register_buffer("fixed", torch.zeros(1))
        self.bank = MemoryBank(4, "reservoir")


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("kind", [AveragedModel, torch.optim.swa_utils.AveragedModel])
def test_weights_are_averaged_and_dynamic_buffers_copied(kind, use_buffers):
    model = Model()
    model.bank.append(torch.zeros(3, 2))
    average = kind(model, use_buffers=use_buffers)
    model.bank.clear()  # The next bank has one row, which PyTorch would broadcast over three.
    for step in range(1, 6):
        model.weight.data.fill_(step)
        model.fixed.fill_(step)
        model.stats = model.twin = torch.arange(step) if step != 3 else None
        model.bank.append(torch.full((1, 2), float(step)), steps=torch.tensor([step]))
        average.update_parameters(model)
        mean = torch.tensor([(step + 1) / 2])
        expected = model.state_dict() | {"weight": mean} | ({"fixed": mean} if use_buffers else {})
        assert_close(average.module.state_dict(), expected)
    assert average.module.stats.data_ptr() != model.stats.data_ptr()
    assert average.module.bank.rows.data_ptr() != model.bank.rows.data_ptr()

    fresh = AveragedModel(Model())
    fresh.load_state_dict(average.state_dict())
    assert_close(fresh.state_dict(), average.state_dict())


def test_batch_norm_is_averaged_also_after_make_dynamic():
    model = make_dynamic(nn.BatchNorm1d(1))
    average = AveragedModel(model, use_buffers=True)
    for value in 2, 4:
        model.running_mean.fill_(value)
        average.update_parameters(model)
    assert average.module.running_mean.item() == 3


def test_a_failed_update_leaves_the_buffers_in_place():
    model = Model()
    average = AveragedModel(model)
    model.fixed = torch.zeros(3)
    with pytest.raises(RuntimeError, match="shape"):
        average.update_parameters(model)
    assert list(model.state_dict()) == list(Model().state_dict())


def test_a_bank_added_later_is_named():
    model = Model()
    average = AveragedModel(model)
    model.second = MemoryBank()
    with pytest.raises(ValueError, match=r"has 3 banks and dynamic modules.*has 2"):
        average.update_parameters(model)


def test_the_average_of_a_parameter_starts_again_when_it_changes_shape():
    model = make_dynamic(nn.ParameterDict({"points": torch.zeros(3)}), parameters=["points"])
    average = AveragedModel(model)
    average.update_parameters(model)
    model.points.data = torch.tensor([4.0])  # PyTorch would broadcast this over three.
    average.update_parameters(model)
    assert average.module.points.tolist() == [4]


@pytest.mark.parametrize("through_data", [False, True])
@pytest.mark.parametrize("floats_only", [False, True], ids=["timm", "ultralytics"])
@pytest.mark.parametrize("batches", [1, 3])  # After three, the state dict has a copy of the rows.
def test_an_average_over_state_dicts_never_gives_blended_rows(floats_only, batches, through_data):
    model = MemoryBank(8)
    average = MemoryBank(8)
    for _ in range(batches):
        model.append(torch.ones(5))
        average.append(torch.zeros(5))
    entries = average.state_dict().values()
    average.state_dict()  # A later one does not hide the edits of the first.
    for ours, theirs in zip(entries, model.state_dict().values(), strict=True):
        if ours.is_floating_point() or not floats_only:
            (ours.data if through_data else ours).copy_(0.9 * ours + 0.1 * theirs)
    for use in lambda bank: bank.rows, MemoryBank.state_dict, pickle.dumps, copy.deepcopy:
        with pytest.raises(RuntimeError, match="written into this bank's state dict"):
            use(average)
    average.load_state_dict(model.state_dict())
    assert_close(average.rows, model.rows)


def each(update):
    return lambda ours, theirs: [update(*pair) for pair in zip(ours, theirs, strict=True)]


UPDATES = {
    "copy": each(lambda ours, theirs: ours.copy_(theirs)),
    "blend": each(lambda ours, theirs: ours.copy_(0.9 * ours + 0.1 * theirs.to("cpu", copy=True))),
    "data": each(lambda ours, theirs: ours.data.mul_(0.9).add_(theirs.data, alpha=0.1)),
    "assign": each(lambda ours, theirs: setattr(ours, "data", theirs.clone())),
    "foreach": lambda ours, theirs: torch._foreach_lerp_(ours, theirs, 0.1),
    "scaled": lambda ours, theirs: torch._foreach_add_(ours, torch._foreach_mul(theirs, 0.1)),
}
CHANGES = {
    "append": lambda bank: bank.append(torch.ones(1)),
    "keep": lambda bank: bank.keep([1, 0]),
    "assign": lambda bank: setattr(bank, "rows", torch.ones(2)),
    "edit": lambda bank: bank.rows.data.add_(1),
}


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("change", CHANGES)
def test_an_average_over_buffers_never_leaves_a_full_queue_stale(update, change):
    model = nn.ModuleDict({"other": MemoryBank(), "bank": MemoryBank(2)})
    model.bank.append(torch.arange(2.0))
    average = copy.deepcopy(model)
    lists = list(average.buffers()), list(model.buffers())
    UPDATES[update](*lists)  # Equal banks need no copy.
    CHANGES[change](model.bank)
    with pytest.raises(RuntimeError, match=r"'bank' was given the buffers.*load_state_dict"):
        UPDATES[update](*lists)
    average.bank.load_state_dict(model.bank.state_dict())
    UPDATES[update](*lists)
    assert_close(average.bank.rows, model.bank.rows)


def test_a_backup_of_the_buffers_is_restored_only_while_the_bank_is_unchanged():
    model = nn.Sequential(MemoryBank())
    backup = [buffer.detach().clone() for buffer in model.buffers()]
    UPDATES["copy"](model.buffers(), backup)
    assert type(pickle.loads(pickle.dumps(backup))[0]) is torch.Tensor
    model[0].append(torch.ones(1))
    with pytest.raises(RuntimeError, match="an earlier time"):
        UPDATES["copy"](model.buffers(), backup)
