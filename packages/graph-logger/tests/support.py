"""Models and checks that several test files share."""

import torch
from torch import nn

from graph_logger import capture, guard, record

GLOBAL_HOOKS = (
    "_global_forward_pre_hooks",
    "_global_forward_hooks",
    "_global_forward_hooks_with_kwargs",
)
HOSTILE = '</script><b>"x'


class Lambda(nn.Module):
    """A model whose forward is `function(self, ...)`, with the given members."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return x + self.linear(self.norm(x))


class Flawed(nn.Module):
    """Has repeats, buffers, and one of each kind of finding."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.gate = nn.Linear(4, 4)
        self.aux = nn.Linear(4, 1)
        self.old = nn.Linear(4, 1)
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        self.aux(x)
        gate = torch.from_numpy(self.gate(x).detach().numpy() * 2)
        return self.head(x * gate)


def hostile_model():
    inner = nn.Sequential()
    inner.add_module("a\\N&amp;'\x1b\n$data<!--", nn.Linear(4, 4))
    inner.add_module("relu", nn.ReLU())
    model = type(HOSTILE, (nn.Sequential,), {})()
    model.add_module(HOSTILE, inner)
    model.add_module("after", Block())
    model.register_parameter(HOSTILE + "p", nn.Parameter(torch.ones(1)))
    return model


def label(node):
    return node.name or (f"{node.module}/{node.op}" if node.module else node.op)


def wires(graph):
    """Every edge as "source>target", with its kind unless that is "data"."""
    return {
        f"{label(graph.nodes[e.source])}>{label(graph.nodes[e.target])}"
        + ("" if e.kind == "data" else f":{e.kind}")
        for e in graph.edges
    }


def expect(text):
    return set(text.split())


def trace(function, *inputs, **members):
    """The graph of `function(model, *inputs)`, whose inputs are named x, y and z."""
    forward = Lambda(lambda model, **named: function(model, *named.values()), **members)
    return capture(forward, **dict(zip("xyz", inputs, strict=False)))


def measured(function, *inputs, **members):
    """The same with `measure=True`, and with a backward pass if the result is a loss."""
    model = Lambda(lambda model, **named: function(model, *named.values()), **members)
    with record(model, measure=True) as recording:
        result = model(**dict(zip("xyz", inputs, strict=False)))
        if result.requires_grad and not result.dim():
            result.backward()
    return recording.graph


def upstream(graph, node):
    """The ids of the nodes whose values a node depends on."""
    found = {node.id}
    for edge in reversed(graph.edges):
        if edge.target in found and edge.kind != "shape":
            found.add(edge.source)
    return found


def only(graph, **fields):
    (node,) = [n for n in graph.nodes if all(getattr(n, k) == v for k, v in fields.items())]
    return node


def found(graph, *kinds):
    return {finding.name for finding in graph.findings if finding.kind in kinds}


def assert_nothing_left(model):
    assert not any(getattr(nn.modules.module, name) for name in GLOBAL_HOOKS)
    assert torch._C._len_torch_function_stack() == 0
    assert not _optimizer_hooks()
    assert torch.overrides.has_torch_function is torch._C._has_torch_function
    for module in model.modules():
        assert not module._forward_hooks
        assert not module._forward_pre_hooks
        assert not module._forward_pre_hooks_with_kwargs
    assert not any(parameter._backward_hooks for parameter in model.parameters())


def _optimizer_hooks():
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    return _global_optimizer_pre_hooks | _global_optimizer_post_hooks


def failure_of(extra):
    """The first warning of a step that calls `extra` and makes a NaN."""
    model = nn.Linear(4, 1)
    step = guard(model, strict=True)(lambda x: (extra(), model(x.log()).sum().backward()))
    step(-torch.ones(4))
    return step.failure.warnings[0].message
