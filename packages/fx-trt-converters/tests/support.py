"""What the tests share."""

import torch
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import fx_trt_converters as fx_trt

BATCH = Dim("batch", min=1, max=8)


class Fn(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def assert_converts(model, *inputs, shapes=None, others=(), tolerance=1e-5, build=True):
    """The network matches PyTorch on `inputs` and on each of `others`, and builds."""
    if not isinstance(model, nn.Module):
        model, shapes = Fn(model), shapes and (shapes,)
    network = fx_trt.convert(model.eval(), inputs, shapes)
    for arguments in (inputs, *others):
        with torch.no_grad():
            expected = model(*pytree.tree_map_only(torch.Tensor, torch.clone, arguments))
        actual = network.evaluate(*arguments)
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    if build:
        assert len(network.build()) > 1000
    return network


def layer_types(network):
    definition = network.definition
    return [definition.get_layer(i).type.name for i in range(definition.num_layers)]


def randomized(model):
    """With statistics and biases that differ from the defaults, which would hide mistakes."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and tensor.dim() == 1:
                is_scale = name.endswith(("running_var", "weight", "layer_scale_parameter"))
                tensor.uniform_(0.7, 1.3) if is_scale else tensor.normal_(0, 0.1)
    return model.eval()


class Partly(nn.Module):
    """Two convertible stretches around an operation that TensorRT lacks."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 2)
        self.register_buffer("order", torch.tensor(2.0))

    def forward(self, x):
        hidden = self.first(x).sigmoid()
        odd = torch.igamma(self.order, hidden)
        return {"scores": self.last(odd + hidden), "hidden": (hidden, None)}


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        return x + self.calls.add_(1)
