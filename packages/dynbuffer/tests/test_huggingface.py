import copy
from pathlib import Path

import accelerate
import diffusers
import diffusers.hooks
import peft
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close
from transformers import PreTrainedConfig, PreTrainedModel

from dynbuffer import MemoryBank, PreTrainedMixin, gathered, make_dynamic
from dynbuffer.huggingface import make_room


class Config(PreTrainedConfig):
    model_type = "detector"


class Base(PreTrainedMixin, PreTrainedModel):
    config_class = Config
    base_model_prefix = "base"

    def __init__(self, config):
        super().__init__(config)
        self.linear = nn.Linear(2, 2)
        self.bank = MemoryBank(4, "reservoir")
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
    model.ids = torch.tensor([16777217])
    model.mean = torch.ones(3, 2)
    return model


@pytest.mark.parametrize("prepare", [fit, lambda model: model], ids=["fitted", "empty"])
def test_a_model_comes_back_whole(tmp_path, prepare):
    model = prepare(Base(Config()))
    for _ in range(2):
        model.save_pretrained(tmp_path)
        loaded, report = Base.from_pretrained(tmp_path, output_loading_info=True)
        assert not any(report.values())
        assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
        batch = torch.rand(3, 2)
        model.bank.append(batch)
        loaded.bank.append(batch)
        assert_close(loaded.bank.rows, model.bank.rows)


def test_the_requested_precision_rounds_only_the_weights(tmp_path):
    model = fit(Base(Config()))
    model.bank.rows += 1001
    model.save_pretrained(tmp_path)
    loaded = Base.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert (loaded.linear.weight.dtype, loaded.ids.tolist()) == (torch.bfloat16, [16777217])
    assert_close(loaded.bank.rows, model.bank.rows, rtol=0, atol=0)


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
    model = fit(Base(Config()))
    other = Base(Config())
    other.bank.append(torch.ones(1, 7))
    other.ids = torch.ones(2, 2)
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    other.save_pretrained(tmp_path, variant="other")
    for loaded in (
        Base.from_pretrained(tmp_path),
        Base.from_pretrained(tmp_path, config=Config()),
        Base.from_pretrained(tmp_path, config=Config(), ignore_mismatched_sizes=True),
        Base.from_pretrained(None, config=Config(), state_dict=model.state_dict()),
        WithHead.from_pretrained(tmp_path, config=Config()).base,
    ):
        assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_that_is_not_safetensors_loads(tmp_path):
    model = fit(Base(Config()))
    model.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_close(Base.from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_a_new_model_from_a_saved_config_is_empty(tmp_path):
    fit(Base(Config())).save_pretrained(tmp_path)
    assert len(Base(Config.from_pretrained(tmp_path)).bank) == 0


class WithoutMixin(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.linear = nn.Linear(2, 2)
        self.bank = MemoryBank()
        self.post_init()


def test_a_loader_that_cannot_size_a_bank_names_the_remedy(tmp_path):
    model = WithoutMixin(Config())
    model.save_pretrained(tmp_path)
    assert len(fit_with_columns(WithoutMixin.from_pretrained(tmp_path)).bank) == 9
    fit_with_columns(model).save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match=r"dynbuffer\.PreTrainedMixin"):
        WithoutMixin.from_pretrained(tmp_path, ignore_mismatched_sizes=True)
    with pytest.raises(RuntimeError, match="make_room"):
        accelerate.load_checkpoint_and_dispatch(Head(), str(tmp_path), device_map={"": "cpu"})


def test_the_mixin_must_come_first():
    with pytest.raises(TypeError, match="first base"):
        type("Wrong", (PreTrainedModel, PreTrainedMixin), {})


def test_the_frozen_model_loads():
    model = Base.from_pretrained(Path(__file__).parent / "frozen" / "pretrained-v1")
    expected = fit(Base(Config()))
    assert_close(model.bank.state_dict(), expected.bank.state_dict())
    assert_close([model.ids, model.mean], [expected.ids, expected.mean])


def fit_with_columns(model):
    model.bank.append(torch.arange(18.0).view(9, 2), labels=torch.arange(9))
    return model


def check_goes_on_alike(loaded, model):
    for each in loaded, model:
        fit_with_columns(each)
    assert_close(loaded.bank.state_dict(), model.bank.state_dict(), rtol=0, atol=0)


class Growing(Base):
    def post_init(self):
        self.words = make_dynamic(nn.Embedding(1, 2), parameters=["weight"])
        super().post_init()


def test_columns_parameters_and_precision_come_back(tmp_path):
    model = fit_with_columns(Growing(Config()))
    model.words.weight.data = torch.rand(5, 2)
    model.ids = torch.tensor([1e60], dtype=torch.float64)
    model.save_pretrained(tmp_path)
    loaded = Growing.from_pretrained(tmp_path)
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    check_goes_on_alike(loaded, model)


def test_a_checkpoint_without_the_bank_leaves_it_empty(tmp_path):
    model = Base(Config())
    model.save_pretrained(tmp_path, state_dict=model.linear.state_dict(prefix="linear."))
    check_goes_on_alike(Base.from_pretrained(tmp_path), model)


class Head(nn.Module):
    def __init__(self, columns=()):
        super().__init__()
        self.linear = nn.Linear(2, 2)
        self.bank = MemoryBank(4, "reservoir", columns=columns)


@pytest.mark.parametrize("name", ["model.safetensors", "model.bin", "shards"])
def test_accelerate_assigns_a_bank_by_name(tmp_path, name):
    model = fit_with_columns(Head())
    path = tmp_path / name
    if name == "shards":
        accelerate.Accelerator(cpu=True).save_model(model, path, max_shard_size=40)
    else:
        (torch.save if name == "model.bin" else save_file)(model.state_dict(), path)
    with accelerate.init_empty_weights():
        empty = Head()
    loaded = accelerate.load_checkpoint_and_dispatch(
        make_room(empty, path), str(path), device_map={"": "cpu"}
    )
    check_goes_on_alike(loaded, model)


def test_a_checkpoint_that_cannot_be_found_or_read_is_named(tmp_path):
    with pytest.raises(ValueError, match="0 index or safetensors files"):
        make_room(Head(), tmp_path)
    for name in "model.index.json", "model.safetensors", "model.bin":
        (tmp_path / name).write_text("[1")
        with pytest.raises(ValueError, match=f"{name} is not"):
            make_room(Head(), tmp_path / name)


class Diffuser(PreTrainedMixin, diffusers.ModelMixin, diffusers.ConfigMixin):
    @diffusers.configuration_utils.register_to_config
    def __init__(self, width=2):
        super().__init__()
        self.linear = nn.Linear(width, 2)
        self.bank = MemoryBank(4, "reservoir", local=True)


@pytest.mark.parametrize("low_cpu_mem_usage", [False, True])
@pytest.mark.parametrize("shard_size", ["1GB", 40])
def test_diffusers_loads_a_bank(tmp_path, low_cpu_mem_usage, shard_size):
    model = fit_with_columns(Diffuser())
    with gathered(model):
        model.save_pretrained(tmp_path, max_shard_size=shard_size)
    loaded = Diffuser.from_pretrained(tmp_path, low_cpu_mem_usage=low_cpu_mem_usage)
    check_goes_on_alike(loaded, model)


@pytest.mark.parametrize("saved_module", ["head", "bank"])
def test_a_peft_adapter_carries_a_bank(tmp_path, saved_module):
    def build(columns):
        return nn.ModuleDict({"body": nn.Linear(2, 2), "head": Head(columns)})

    config = peft.LoraConfig(r=1, target_modules=["body"], modules_to_save=[saved_module])
    model = peft.get_peft_model(build(["labels"]), config)
    fit_with_columns(model.head)
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(build(["labels"]), tmp_path)
    check_goes_on_alike(loaded.merge_and_unload().head, model.merge_and_unload().head)
    with pytest.raises(RuntimeError, match="name the columns in advance"):
        peft.PeftModel.from_pretrained(build([]), tmp_path)


def test_the_low_memory_load_of_peft_rounds_nothing(tmp_path):
    def build():
        return nn.ModuleDict({"body": nn.Linear(2, 2), "bank": MemoryBank(columns=["ids"])})

    config = peft.LoraConfig(r=1, target_modules=["body"], modules_to_save=["bank"])
    model = peft.get_peft_model(build(), config)
    rows = torch.tensor([[1 + 1e-12]], dtype=torch.float64)
    ids = torch.tensor([2**24 + 1])
    model.bank.append(rows, ids=ids)
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(build(), tmp_path, low_cpu_mem_usage=True)
    assert_close([loaded.bank.rows, loaded.bank.columns["ids"]], [rows, ids], rtol=0, atol=0)


def test_offloading_buffers_leaves_a_bank_its_rows():
    model = torch.nn.Linear(1, 1)
    model.bank = MemoryBank()
    model.bank.append(torch.ones(1), labels=torch.tensor([5]))
    accelerate.cpu_offload(model, "cpu", offload_buffers=True)
    assert model.bank.rows.tolist() == [1]
    model.bank.append(torch.zeros(1), labels=torch.tensor([6]))
    assert model.bank["labels"].tolist() == [5, 6]


@pytest.mark.parametrize("level", ["leaf_level", "block_level"])
def test_group_offloading_to_disk_leaves_a_bank_its_rows(tmp_path, level):
    class Collecting(Head):
        def forward(self, x):
            self.bank.append(x)
            return self.linear(x) @ self.bank.rows.T

    model = nn.Sequential(Collecting())
    cpu = torch.device("cpu")
    expected = copy.deepcopy(model)
    diffusers.hooks.apply_group_offloading(
        model, cpu, cpu, level, num_blocks_per_group=1, offload_to_disk_path=str(tmp_path)
    )
    for x in torch.rand(3, 2, 2):
        assert_close(model(x), expected(x))
    assert_close(model[0].bank.state_dict(), expected[0].bank.state_dict())
