import pytest
import torch
from safetensors.torch import load_file, load_model, save_file, save_model
from torch.testing import assert_close

from dynbuffer import DynamicBufferModule, MemoryBank

pytestmark = pytest.mark.quick


class Model(DynamicBufferModule):
    def __init__(self, rows):
        super().__init__()
        self.register_buffer("stats", torch.rand(rows + 1))
        self.register_buffer("a_twin", self.stats)
        self.register_buffer("ids", torch.arange(rows) if rows else None)
        self.banks = torch.nn.ModuleList([MemoryBank(), MemoryBank(4), MemoryBank(4, "reservoir")])
        for _ in range(rows):
            self.append(torch.rand(1, 2))

    def append(self, rows):
        for bank in self.banks:
            bank.append(rows)


@pytest.mark.parametrize(("saved_rows", "own_rows"), [(7, 0), (2, 9), (0, 0)])
def test_save_model_and_load_model(tmp_path, saved_rows, own_rows):
    saved = Model(saved_rows)
    model = Model(own_rows)
    path = str(tmp_path / "model.safetensors")
    save_model(saved, path)
    load_model(model, path)
    assert model.a_twin is model.stats
    rows = torch.rand(9, 2)
    saved.append(rows)
    model.append(rows)
    assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_the_format_version_survives(tmp_path):
    state = MemoryBank().state_dict()
    state["_extra_state"][0] = 3
    save_file(state, tmp_path / "newer.safetensors")
    with pytest.raises(RuntimeError, match="Upgrade dynbuffer"):
        MemoryBank().load_state_dict(load_file(tmp_path / "newer.safetensors"))


@pytest.mark.parametrize("names", ["ab", "ba"])
def test_a_bank_under_two_names_loads_unless_strict(tmp_path, names):
    saved, model = (torch.nn.ModuleDict(dict.fromkeys(names, MemoryBank())) for _ in range(2))
    saved.a.append(torch.rand(3, 2))
    save_model(saved, tmp_path / "model.safetensors")
    load_model(model, tmp_path / "model.safetensors", strict=False)
    assert_close(model.state_dict(), saved.state_dict())
