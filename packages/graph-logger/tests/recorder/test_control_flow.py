"""`cond` and the other control-flow ops need the compiler, which a recording pauses."""

import contextlib
import subprocess
import sys

import pytest
import torch
from support import Lambda, assert_nothing_left, only
from torch import nn
from torch.utils.checkpoint import checkpoint

from graph_logger import record

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


def cond(m, x):
    return torch.cond(x.sum() > 0, lambda x: m.act(m.a(x)), lambda x: m.a(-x), (x,))


def scan(m, x):
    from torch._higher_order_ops.scan import scan

    def combine(carry, row):
        carry = m.act(m.a(carry + row))
        return carry, carry.clone()

    return scan(combine, torch.zeros(4), x)[1]


def while_loop(m, x):
    def body(count, h):
        return count + 1, m.act(m.a(h))

    return torch.while_loop(lambda count, h: count < 2, body, (torch.tensor(0), x))[1]


def run(operator, watch):
    torch.compiler.reset()
    torch.manual_seed(0)
    members = {"first": nn.Linear(4, 4), "a": nn.Linear(4, 4), "act": nn.Tanh()}
    model = Lambda(lambda m, x: operator(m, m.first(x).abs()), **members)
    with watch(model) as recording:
        output = model(torch.ones(2, 4))
        output.sum().backward()
    assert_nothing_left(model)
    return recording, (output, [parameter.grad for parameter in model.parameters()])


@pytest.mark.parametrize(
    "operator", [pytest.param(cond, marks=pytest.mark.quick), scan, while_loop]
)
def test_gradients_are_those_of_a_plain_step(operator):
    try:
        _, expected = run(operator, contextlib.nullcontext)
    except Exception as error:
        pytest.skip(f"this torch cannot train through {operator.__name__}: {type(error).__name__}")
    recording, actual = run(operator, record)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    node = only(recording.graph, op=operator.__name__)
    assert (set(node.parameters), node.uncounted) == ({"a.weight", "a.bias"}, True)
    assert recording.graph.findings == ()


def test_flex_attention():
    from torch.nn.attention.flex_attention import flex_attention

    def forward(m, x):
        return flex_attention(x, x, x, score_mod=lambda score, b, h, q, k: score + m.bias[h])

    model, x = Lambda(forward, bias=nn.Parameter(torch.randn(2))), torch.randn(1, 2, 4, 16)
    with torch.no_grad():
        expected = model(x)
        with record(model) as recording:
            assert torch.equal(model(x), expected)
    node = only(recording.graph, op="flex_attention")
    assert (node.parameters, node.flops) == (("bias",), 2 * 2 * 4 * 4 * 32)


def test_a_checkpoint_recomputes_compiled_code_as_it_first_ran():
    block = torch.compile(nn.Sequential(nn.Linear(4, 4), nn.GELU()), backend="aot_eager")
    model = Lambda(lambda m, x: checkpoint(m.block, x, use_reentrant=False), block=block)
    with record(model) as recording:
        model(torch.ones(2, 4)).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert recording.graph.warnings == ()


def test_when_the_pass_itself_loads_the_compiler():
    code = """
import sys, torch, graph_logger
class Net(torch.nn.Linear):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.inner(x), lambda x: x + self.weight[0], (x,))
model = Net(2, 2, bias=False)
model.inner = torch.nn.Linear(2, 2)
with graph_logger.record(model) as recording:
    assert "torch._dynamo" not in sys.modules
    model(torch.ones(2)).sum().backward()
# Torch 2.6 gives the other branch's weight no gradient, where later versions give it zeros.
expected = ["weight"] if model.weight.grad is None else []
assert [finding.name for finding in recording.graph.findings] == expected
print(model.inner.bias.grad.tolist(), [node.op for node in recording.graph.nodes])
"""
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=False
    )
    ops = ["input", "sum", "gt", "cond", "output", "sum", "output"]
    assert result.stdout == f"[1.0, 1.0] {ops}\n", result.stderr


@pytest.mark.quick
def test_a_custom_function_under_vmap_is_not_compiled():
    class Double(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x * 2)
        setup_context = staticmethod(lambda *_: None)
        backward = staticmethod(lambda _, gradient: gradient * 2)

    torch.compiler.reset()  # This loads the compiler, which a recording then pauses.
    model = Lambda(lambda m, x: torch.vmap(Double.apply)(m.a(x)), a=nn.Linear(4, 1))
    with record(model) as recording:
        model(torch.ones(3, 4)).sum().backward()
    assert model.a.bias.grad.item() == 6
    assert not recording.graph.findings
