import json
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import PreTrainedConfig, PreTrainedModel

from dynbuffer import MemoryBank, PreTrainedMixin


class Config(PreTrainedConfig):
    model_type = "detector"


class Base(PreTrainedMixin, PreTrainedModel):
    config_class = Config
    base_model_prefix = "base"

    def __init__(self, config):
        super().__init__(config)
        self.linear, self.bank = nn.Linear(2, 2), MemoryBank(4, "reservoir")
        self.register_buffer("ids", torch.empty(0))
        self.register_buffer("mean", None)
        self.post_init()


class WithHead(PreTrainedMixin, PreTrainedModel):
    config_class = Config
    base_model_prefix = "base"

    def __init__(self, config):
        super().__init__(config)
        self.base = Base(config)
        self.post_init()


def fit(model):
    model.bank.append(torch.arange(18.0).view(9, 2))
    model.ids, model.mean = torch.tensor([16777217]), torch.ones(3, 2)
    return model


@pytest.mark.parametrize("prepare", [fit, lambda model: model], ids=["fitted", "empty"])
def test_a_model_comes_back_whole(tmp_path, prepare):
    model = prepare(Base(Config()))
    for _ in range(2):  # The second save has other shapes than the config remembers.
        model.save_pretrained(tmp_path)
        loaded, report = Base.from_pretrained(tmp_path, output_loading_info=True)
        assert not any(report.values())
        assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
        batch = torch.rand(3, 2)
        model.bank.append(batch)
        loaded.bank.append(batch)
        assert_close(loaded.bank.rows, model.bank.rows)


def test_the_requested_precision_applies_to_floats_only(tmp_path):
    fit(Base(Config())).save_pretrained(tmp_path)
    loaded = Base.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert (loaded.bank.rows.dtype, loaded.ids.tolist()) == (torch.bfloat16, [16777217])


def test_base_and_head_models_load_each_other(tmp_path):
    model = WithHead(Config())
    fit(model.base)
    model.save_pretrained(tmp_path / "head")
    base = Base.from_pretrained(tmp_path / "head")
    base.save_pretrained(tmp_path / "base")
    for name in "head", "base":
        assert_close(WithHead.from_pretrained(tmp_path / name).state_dict(), model.state_dict())


def test_the_shapes_are_those_of_a_given_state_dict(tmp_path):
    state = fit(Base(Config())).state_dict()
    Base(Config()).save_pretrained(tmp_path, state_dict=dict(state))
    assert_close(Base.from_pretrained(tmp_path).state_dict(), state)


@pytest.mark.parametrize("shard_size", ["1GB", 20])
def test_the_weights_decide_the_shapes_whatever_the_config_says(tmp_path, shard_size):
    model, other = fit(Base(Config())), Base(Config())
    other.bank.append(torch.ones(1, 7))
    other.ids = torch.ones(2, 2)
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    other.save_pretrained(tmp_path, variant="other")  # This rewrites config.json.
    for loaded in (
        Base.from_pretrained(tmp_path),
        Base.from_pretrained(tmp_path, config=Config()),
        Base.from_pretrained(tmp_path, config=Config(), ignore_mismatched_sizes=True),
        Base.from_pretrained(None, config=Config(), state_dict=model.state_dict()),
        WithHead.from_pretrained(tmp_path, config=Config()).base,
    ):
        assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_the_config_sizes_a_checkpoint_that_is_not_safetensors(tmp_path):
    model = fit(Base(Config()))
    model.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_close(Base.from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_a_new_model_from_a_saved_config_is_empty(tmp_path):
    fit(Base(Config())).save_pretrained(tmp_path)
    assert len(Base(Config.from_pretrained(tmp_path)).bank) == 0


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ({"version": 2}, "format 2.*Upgrade"),
        ({"version": 1, "buffers": {"ids": {"shape": [1], "type": "load"}}}, "damaged"),
        ({"version": 1, "buffers": {"ids": {"shape": [-1], "type": "int64"}}}, "damaged"),
        ("text", "damaged"),
    ],
)
def test_a_config_that_cannot_be_read_is_named(tmp_path, field, message):
    Base(Config()).save_pretrained(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"dynbuffer": field}))
    with pytest.raises(ValueError, match=message):
        Base.from_pretrained(tmp_path)


def test_the_mixin_must_come_first():
    with pytest.raises(TypeError, match="first base"):
        type("Wrong", (PreTrainedModel, PreTrainedMixin), {})


def test_the_frozen_model_loads():
    model = Base.from_pretrained(Path(__file__).parent / "frozen" / "pretrained-v1")
    expected = fit(Base(Config()))
    assert_close(model.bank.state_dict(), expected.bank.state_dict())
    assert_close([model.ids, model.mean], [expected.ids, expected.mean])
