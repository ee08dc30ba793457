"""If one of these fails, PyTorch changed something private that `compat.py` relies on."""

import gc
import sys
import warnings

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from graph_logger.recorder import compat

pytestmark = pytest.mark.quick


def test_sequence_numbers_bracket_an_op():
    x = torch.ones(1, requires_grad=True)
    first = compat.next_sequence_number()
    y = x.sin()
    assert first <= compat.sequence_number(y.grad_fn) < compat.next_sequence_number()


def test_a_custom_function_differs_from_no_grad():
    seen = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(compat.in_custom_function())
            return x

    Probe.apply(torch.ones(1))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            seen.append(compat.in_custom_function())
    assert seen == [True, False, False]


def test_storage_ids_and_bases():
    for device in ("cpu", "meta"):
        x, y = torch.ones(4, device=device), torch.ones(4, device=device)
        assert compat.storage_id(x) == compat.storage_id(x[1:]) != compat.storage_id(y)
        assert compat.base_of(x[1:]) is x
    assert compat.storage_id(torch.ones(4).to_sparse()) is None


def test_transforms_wrap_tensors():
    x, seen = torch.ones(2, 3), []
    torch.vmap(lambda t: seen.extend([compat.unwrapped(t), compat.transform_level()]) or t)(x)
    assert seen[0] is x
    assert seen[1] is not None
    assert compat.transform_level() is None


def test_operator_schemas():
    assert compat.describe_operator(torch.ops.aten.add_.Tensor) == ("add_", ((0, "self"),))
    assert compat.describe_operator(torch.ops.aten.add) == ("add", ())
    assert compat.describe_operator(torch.add) is None


def test_members_and_the_compile_wrapper():
    norm = nn.BatchNorm1d(2)
    assert [len(table) for table in compat.members(norm)] == [0, 2, 3]
    assert compat.stored_members(norm)[2] is compat.members(norm)[2]
    assert compat.without_wrappers(torch.compile(norm, backend="eager")) is norm


def test_global_hooks_and_warning_filters_are_removed_whole():
    calls = []
    torch.compiler.reset()
    filters = list(warnings.filters)
    with (
        compat.compilation_paused(),
        compat.hooks_on_all_modules(lambda *a: calls.append(a), lambda *a: calls.append(a)),
    ):
        nn.ReLU()(torch.ones(1))
    assert [len(arguments) for arguments in calls] == [2, 4]
    assert not nn.modules.module._global_forward_hooks_with_kwargs
    assert warnings.filters == filters
    assert compat.compiler_is_loaded() == ("torch._dynamo" in sys.modules) is True


def test_a_dispatch_mode_is_freed_once():
    freed = []

    class Counted(compat.DispatchMode):
        def __del__(self):
            freed.append(1)

    for _ in range(50):
        with compat.dispatch_mode_on(Counted()):
            compat.push_dispatch_mode(torch._C._pop_torch_dispatch_stack(None))  # As `repr` does.
        gc.collect(0)
    assert len(freed) == 50


def test_the_frames_between_a_hook_and_the_caller():
    seen = []

    def enter(*_):
        seen.extend([sys._getframe(1), sys._getframe(compat.CALLER_DEPTH)])

    class Probe(nn.Module):
        def forward(self):
            return [sys._getframe(1), sys._getframe(4)]

    with compat.hooks_on_all_modules(enter, lambda *_: None):
        assert Probe()() == seen
    assert seen[1] is sys._getframe()


def test_a_mode_can_be_hidden_and_taken_from_under_another():
    class Mode(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    x, lower, upper = torch.ones(1), Mode(), Mode()
    compat.join_mode_stack(lower)
    assert torch.overrides.has_torch_function((x,))
    with compat.fast_paths_kept(lower):
        assert not torch.overrides.has_torch_function((x,))
    with upper:
        compat.leave_mode_stack(lower)
        assert torch.overrides._get_current_function_mode_stack() == [upper]
