import copy
import inspect
import pickle
from abc import ABC

import pytest
import torch
from torch import nn

from dynbuffer import DynamicBufferMixin, DynamicBufferModule, make_dynamic

pytestmark = pytest.mark.quick


class Listed(DynamicBufferModule):
    dynamic_buffers = ("bank",)

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2))
        self.register_buffer("bank", torch.empty(0))
        self.register_buffer("mean", torch.zeros(2))
        self.register_buffer("cache", torch.zeros(2), persistent=False)

    def forward(self, x):
        return x + self.bank.sum()


def sized(module, *keys):
    return module.state_dict() | {key: torch.ones(5) for key in keys}


@pytest.mark.parametrize("key", ["weight", "mean"])
def test_parameters_and_unlisted_buffers_keep_their_shape_check(key):
    with pytest.raises(RuntimeError, match=f"size mismatch for {key}"):
        Listed().load_state_dict(sized(Listed(), "bank", key))


def test_buffers_of_plain_children_keep_their_shape_check():
    module = DynamicBufferModule()
    module.norm = nn.BatchNorm1d(2)
    with pytest.raises(RuntimeError, match=r"size mismatch for norm\.running_mean"):
        module.load_state_dict(sized(module, "norm.running_mean"))


def test_a_buffer_that_is_not_persistent_is_not_loaded():
    module = Listed()
    module.dynamic_buffers = None
    result = module.load_state_dict(sized(module, "mean", "cache"), strict=False)
    assert result.unexpected_keys == ["cache"]
    assert (len(module.mean), len(module.cache)) == (5, 2)


def test_one_name_needs_no_tuple():
    module = Listed()
    module.dynamic_buffers = "bank"
    module.load_state_dict(sized(module, "bank"))
    assert len(module.bank) == 5


@pytest.mark.parametrize("name", ["weight", "cache"])
def test_a_listed_name_must_be_a_persistent_buffer(name):
    module = Listed()
    module.dynamic_buffers = [name]
    with pytest.raises(RuntimeError, match=f'"{name}": Listed lists it as dynamic'):
        module.load_state_dict(module.state_dict())


@pytest.mark.parametrize(
    "bases", [(DynamicBufferMixin, nn.BatchNorm1d, ABC), (nn.BatchNorm1d, DynamicBufferMixin)]
)
def test_the_mixin_goes_on_either_side_of_a_class_with_its_own_loader(bases):
    module = type("Norm", bases, {})(2, affine=False)
    module.load_state_dict({"running_mean": torch.ones(5), "running_var": torch.ones(5)})
    assert module.running_mean.tolist() == [1] * 5


def test_an_override_may_call_up_with_pytorchs_keywords():
    class Overriding(Listed):
        def _load_from_state_dict(self, *args):
            names = list(inspect.signature(nn.Module._load_from_state_dict).parameters)[1:]
            super()._load_from_state_dict(**dict(zip(names, args, strict=True)))

    module = Overriding()
    module.load_state_dict(sized(module, "bank"))
    assert len(module.bank) == 5


def test_get_tensor_attribute():
    module = Listed()
    assert module.get_tensor_attribute("bank") is module.bank
    assert module.get_tensor_attribute("weight") is module.weight
    module.bank = None
    for name in "bank", "training":
        with pytest.raises(ValueError, match=f"Listed.{name} is not a tensor"):
            module.get_tensor_attribute(name)
    with pytest.raises(AttributeError):
        module.get_tensor_attribute("absent")


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_a_loaded_module_can_be_scripted():
    module = Listed()
    module.load_state_dict(sized(module, "bank"))
    scripted = torch.jit.script(module)
    assert scripted(torch.zeros(1)).item() == 5
    with pytest.raises(TypeError, match="TorchScript"):
        make_dynamic(scripted)


def test_make_dynamic_changes_only_the_named_buffers():
    model = nn.Sequential(nn.BatchNorm1d(2), Listed())
    assert make_dynamic(model, ["0.running_mean"]) is model
    make_dynamic(model, "1.mean")
    make_dynamic(model, iter(["0.num_batches_tracked"]))
    model.load_state_dict(sized(model, "0.running_mean", "1.mean", "1.bank"))
    assert len(model[0].running_mean) == len(model[1].mean) == len(model[1].bank) == 5
    assert type(model[0]) is nn.BatchNorm1d
    assert Listed.dynamic_buffers == ("bank",)
    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.running_var"):
        model.load_state_dict(sized(model, "0.running_var"))


def test_make_dynamic_refuses_a_wrong_name_and_changes_nothing():
    model = nn.Sequential(nn.BatchNorm1d(2))
    with pytest.raises(ValueError, match=r"'0.runing_var'.*key of the state dict"):
        make_dynamic(model, ["0.running_mean", "0.runing_var"])
    with pytest.raises(RuntimeError, match="size mismatch"):
        model.load_state_dict(sized(model, "0.running_mean"))
    with pytest.raises(TypeError, match=r"Expected a torch\.nn\.Module, but got OrderedDict"):
        make_dynamic(model.state_dict())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_module_made_dynamic_loads_into_itself(clone):
    original = make_dynamic(nn.BatchNorm1d(2))
    twin = clone(original)
    twin.load_state_dict(sized(twin, "running_mean"))
    assert (len(original.running_mean), len(twin.running_mean)) == (2, 5)


def test_a_lazy_module_made_dynamic_loads_before_and_after_use():
    module = make_dynamic(nn.LazyBatchNorm1d())
    used = nn.BatchNorm1d(3)
    used(torch.rand(4, 3))
    module.load_state_dict(nn.LazyBatchNorm1d().state_dict())
    module.load_state_dict(used.state_dict())
    assert torch.equal(module.running_mean, used.running_mean)
