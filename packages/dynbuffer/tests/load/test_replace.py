"""What a dynamic buffer holds after a load, for each way to declare and to load one."""

import io
from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import dynbuffer
from dynbuffer import DynamicBufferModule, make_dynamic

pytestmark = pytest.mark.quick


def holder(cls=DynamicBufferModule, **buffers):
    module = cls()
    for name, buffer in buffers.items():
        module.register_buffer(name, buffer)
    return module


@pytest.fixture(params=["subclass", "make_dynamic"])
def dynamic(request):
    if request.param == "subclass":
        return holder
    return lambda **buffers: make_dynamic(holder(nn.Module, **buffers))


def inference_tensor():
    with torch.inference_mode():
        return torch.zeros(2, 3)


KINDS = {
    "none": lambda: None,
    "empty": lambda: torch.empty(0),
    "scalar": lambda: torch.tensor(0.0),
    "larger": lambda: torch.zeros(9, 3),
    "same": lambda: torch.zeros(2, 3),
    "lazy": nn.UninitializedBuffer,
    "meta": lambda: torch.empty(4, device="meta"),
    "inference": inference_tensor,
    "expanded": lambda: torch.zeros(1).expand(2, 3),
    "sparse": lambda: torch.eye(4).to_sparse(),
    "numpy": lambda: torch.from_numpy(np.zeros((2, 3), np.float32)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_buffer_loads(dynamic, kind, swap_mode):
    for load in nn.Module.load_state_dict, dynbuffer.load_state_dict:
        for strict, assign in (True, True), (True, False), (False, True), (False, False):
            module = dynamic(bank=KINDS[kind]())
            saved = torch.rand(2, 3)
            result = load(module, {"bank": saved}, strict=strict, assign=assign)
            assert result == ([], [])
            assert type(module.bank) is torch.Tensor
            assert_close(module.bank, saved, rtol=0, atol=0)
            assert (module.bank.data_ptr() == saved.data_ptr()) == assign
            assert list(module.state_dict()) == ["bank"]


@pytest.mark.parametrize("kind", [k for k in KINDS if k not in ("none", "lazy", "meta")])
@pytest.mark.parametrize("assign", [False, True])
def test_every_kind_of_saved_tensor_loads(kind, assign):
    module = holder(bank=torch.ones(1))
    saved = KINDS[kind]()
    module.load_state_dict({"bank": saved}, assign=assign)
    assert_close(module.bank, saved)
    if not assign:
        module.bank.mul_(2)  # It is an ordinary, writable tensor.


def test_memory_mapped_files_are_never_written(tmp_path, dynamic):
    path = tmp_path / "raw"
    path.write_bytes(bytes(16))
    module = dynamic(bank=torch.from_file(str(path), shared=True, size=4))
    torch.save({"bank": torch.ones(4)}, tmp_path / "saved.pt")
    state = torch.load(tmp_path / "saved.pt", mmap=True, weights_only=True)
    module.load_state_dict(state, assign=True)
    module.load_state_dict({"bank": torch.full((6,), 2.0)})
    assert module.bank.tolist() == [2] * 6
    assert state["bank"].tolist() == [1] * 4
    assert path.read_bytes() == bytes(16)


@pytest.mark.parametrize(
    ("own", "saved", "expected"),
    [
        (torch.float32, torch.int64, torch.int64),
        (torch.float32, torch.bool, torch.bool),
        (torch.float32, torch.complex64, torch.complex64),
        (torch.int64, torch.float16, torch.float16),
        (torch.int8, torch.int64, torch.int64),
        (torch.float16, torch.float32, torch.float32),
        (torch.float64, torch.bfloat16, torch.float64),
        (torch.complex128, torch.complex64, torch.complex128),
    ],
)
def test_dtype(own, saved, expected):
    module = holder(bank=torch.empty(0, dtype=own))
    module.load_state_dict({"bank": torch.ones(2, dtype=saved)})
    assert module.bank.dtype == expected
    module.load_state_dict({"bank": torch.ones(2, dtype=saved)}, assign=True)
    assert module.bank.dtype == saved


def test_large_integers_are_exact(dynamic):
    module = dynamic(bank=torch.empty(0))
    module.load_state_dict({"bank": torch.tensor([16777217])})
    assert module.bank.tolist() == [16777217]


def test_a_view_leaves_its_neighbours_alone(dynamic):
    base = torch.zeros(6)
    module = dynamic(bank=base[:2])
    module.load_state_dict({"bank": torch.ones(5)})
    assert module.bank.tolist() == [1] * 5
    assert base.tolist() == [0] * 6


def test_a_longer_key_is_unexpected_and_resizes_nothing(dynamic):
    module = dynamic(bank=torch.zeros(2))
    result = module.load_state_dict({"bank.extra": torch.ones(7)}, strict=False)
    assert result == (["bank"], ["bank.extra"])
    assert module.bank.tolist() == [0, 0]


def test_a_shrunk_buffer_saves_small(dynamic):
    module = dynamic(bank=torch.zeros(250_000, 4))
    module.load_state_dict({"bank": torch.ones(250_000, 4)[:1]})
    file = io.BytesIO()
    torch.save(module.state_dict(), file)
    assert file.tell() < 3000


def test_a_load_in_inference_mode_gives_a_trainable_buffer():
    module = holder(bank=torch.empty(0))
    with torch.inference_mode():
        module.load_state_dict({"bank": torch.ones(2)})
    weight = torch.ones(2, requires_grad=True)
    (weight * module.bank.add_(1)).sum().backward()
    assert weight.grad.tolist() == [2, 2]


@pytest.mark.parametrize("assign", [False, True])
def test_a_saved_parameter_stays_a_buffer(assign):
    module = holder(bank=torch.empty(0))
    module.load_state_dict({"bank": nn.Parameter(torch.ones(2))}, assign=assign)
    assert not module.bank.requires_grad
    assert not list(module.parameters())


def test_assigning_once_does_not_make_later_loads_alias(dynamic):
    state = holder(bank=torch.ones(3)).state_dict()
    dynamic(bank=None).load_state_dict(state, assign=True)
    module = dynamic(bank=None)
    module.load_state_dict(state)
    assert module.bank.data_ptr() != state["bank"].data_ptr()


def test_a_checkpoint_without_data_loads_only_onto_meta():
    state = {"bank": torch.empty(3, device="meta")}
    with pytest.raises(RuntimeError, match=r'"bank".*meta tensor'):
        holder(bank=torch.empty(0)).load_state_dict(state)
    module = holder(bank=torch.empty(0, device="meta"))
    module.load_state_dict(state)
    assert module.bank.shape == (3,)


@pytest.mark.parametrize("old", [None, torch.empty(0)])
@pytest.mark.parametrize("value", [[1, 2], None, np.ones(2)])
def test_an_entry_that_is_no_tensor_is_named(old, value):
    with pytest.raises(RuntimeError, match='"bank": expected a tensor'):
        holder(bank=old).load_state_dict({"bank": value})


def test_a_hook_added_later_can_rename_keys(dynamic):
    module = dynamic(bank=torch.empty(0))
    module.register_load_state_dict_pre_hook(lambda _, s, *rest: s.update(bank=s.pop("old")))
    module.load_state_dict({"old": torch.ones(3)})
    assert module.bank.tolist() == [1, 1, 1]


def test_the_callers_state_is_untouched():
    saved = torch.ones(3)
    state = OrderedDict(bank=saved)
    module = holder(bank=torch.empty(0))
    module.load_state_dict(state)
    module.bank.zero_()
    assert list(state) == ["bank"]
    assert state["bank"] is saved
    assert saved.tolist() == [1, 1, 1]


shapes = st.lists(st.integers(0, 3), max_size=3)


@given(shapes, shapes, st.integers(0, 4), st.sampled_from([torch.float32, torch.int64, torch.bool]))
def test_any_shape_loads_at_any_depth(before, after, depth, dtype):
    def nested(buffer):
        root = leaf = holder(bank=buffer)
        for _ in range(depth):
            root = nn.Sequential(nn.Identity(), root)
        return root, leaf

    saved = (torch.rand(after) * 9).to(dtype)
    target, leaf = nested(torch.zeros(before))
    target.load_state_dict(nested(saved)[0].state_dict())
    assert_close(leaf.bank, saved, rtol=0, atol=0)


def test_only_a_buffer_that_pytorch_could_load_keeps_its_lower_precision(dynamic):
    saved = torch.tensor([1 + 1e-12, 1e60], dtype=torch.float64)
    module = dynamic(a=torch.empty(0), b=torch.zeros(3).bfloat16(), c=torch.zeros(2))
    module.load_state_dict(dict.fromkeys("abc", saved))
    assert module.a.tolist() == module.b.tolist() == [1 + 1e-12, 1e60]
    assert module.c.dtype == torch.float32


def test_a_fitted_module_returns_to_none_only_if_the_checkpoint_says_so(dynamic):
    module = dynamic(target=None)
    file = io.BytesIO()
    torch.save(nn.Sequential(module).state_dict(), file)
    early = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    module.target = torch.ones(2)
    partial = module.state_dict()
    del partial["target"]
    for state in {}, partial:
        assert module.load_state_dict(state, strict=False).missing_keys == ["target"]
        assert module.target.tolist() == [1, 1]
    assert nn.Sequential(module).load_state_dict(early) == ([], [])
    assert module.target is None


def test_a_buffer_first_registered_during_use_loads():
    used = holder(count=torch.zeros(()), target=torch.ones(2))
    listed = holder(count=torch.zeros(()))
    listed.dynamic_buffers = ("target",)
    assert listed.load_state_dict({"count": torch.ones(())}) == ([], [])
    for module, state in [
        (holder(count=torch.zeros(())), used.state_dict()),
        (holder(), dict(used.state_dict())),  # As from safetensors, without metadata.
        (listed, dict(used.state_dict())),
    ]:
        module.load_state_dict(state)
        assert_close(dict(module.named_buffers()), dict(used.named_buffers()))


def test_a_stray_key_is_not_taken_for_a_new_buffer():
    module = holder(count=torch.zeros(()))
    state = module.state_dict()
    state["stray"] = torch.ones(1)
    assert module.load_state_dict(state, strict=False).unexpected_keys == ["stray"]
    assert holder().load_state_dict({"training": torch.ones(1)}, False) == ([], ["training"])


def test_none_survives_a_format_without_metadata(dynamic):
    module = dynamic(target=torch.ones(2))
    assert module.load_state_dict(dict(dynamic(target=None).state_dict())) == ([], [])
    assert module.target is None
