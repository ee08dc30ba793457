"""The private parts of PyTorch that the package relies on. A failure here means they changed."""

import pytest
import torch
from torch import nn

from dynbuffer import _compat

pytestmark = pytest.mark.quick


def test_a_graph_holds_a_parameter_until_its_dtype_changes():
    parameter = nn.Parameter(torch.ones(2))
    assert not _compat.is_in_a_graph(parameter)
    loss = parameter.sum()
    assert _compat.is_in_a_graph(parameter)
    parameter.data = parameter.data.double()  # A load that resizes a parameter relies on this.
    assert loss.grad_fn is not None
    assert not _compat.is_in_a_graph(parameter)


def test_a_load_shares_one_error_list_and_flags_assigning():
    calls = []
    model = nn.Sequential(nn.Identity(), nn.Identity())
    for child in model:
        child.register_load_state_dict_pre_hook(lambda *args: calls.append(args))
    model.load_state_dict({}, assign=True)
    assert calls[0][-1] is calls[1][-1]
    assert calls[0][3] == {_compat.ASSIGN_FLAG: True}


def test_hidden_buffers_are_not_listed():
    module = nn.BatchNorm1d(1)
    names = _compat.persistent_names(module)
    with _compat.buffers_hidden([(module, names[1:])]):
        assert [name for name, _ in module.named_buffers()] == names[:1]
    assert [name for name, _ in module.named_buffers()] == names


def test_dynamo_marks_a_constant_function_as_we_do():
    theirs = torch.compiler.assume_constant_result(lambda: 1)
    assert vars(_compat.run_while_tracing(lambda: 1)) == vars(theirs)
