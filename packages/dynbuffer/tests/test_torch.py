"""The private parts of PyTorch that the package relies on. A failure here means they changed."""

import torch
from torch import nn

from dynbuffer import _torch


def test_storage_users_counts_views_and_autograd_graphs():
    tensor = torch.ones(4)
    alone = _torch.storage_users(tensor)
    loss = (torch.ones(2, requires_grad=True) * tensor[:2]).sum()
    assert _torch.storage_users(tensor) > alone
    loss.backward()
    assert _torch.storage_users(tensor) == alone


def test_a_load_shares_one_error_list_and_flags_assigning():
    calls = []
    model = nn.Sequential(nn.Identity(), nn.Identity())
    for child in model:
        child.register_load_state_dict_pre_hook(lambda *args: calls.append(args))
    model.load_state_dict({}, assign=True)
    assert calls[0][-1] is calls[1][-1]
    assert calls[0][3] == {_torch.ASSIGN_FLAG: True}


def test_the_last_hook_runs_last_and_once():
    order, module = [], nn.Module()
    module.register_load_state_dict_pre_hook(lambda *_: order.append("user"))
    _torch.load_with_last_hook(module, lambda *_: order.append("last"), module.load_state_dict, {})
    module.load_state_dict({})
    assert order == ["user", "last", "user"]


def test_hidden_buffers_are_not_listed():
    module = nn.BatchNorm1d(1)
    names = _torch.persistent_names(module)
    with _torch.buffers_hidden([(module, names[1:])]):
        assert [name for name, _ in module.named_buffers()] == names[:1]
    assert [name for name, _ in module.named_buffers()] == names


def test_ddp_is_told_what_to_ignore_as_it_tells_itself():
    ours, theirs = nn.Module(), nn.Module()
    tell = nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model
    tell(ours, ["a"])
    _torch.exclude_from_ddp(ours, ["b"])
    tell(theirs, ["_orig_mod.b", "a", "b"])
    assert vars(ours) == vars(theirs)
