"""A lookup converts with a bool output only if its indices are always valid. PyTorch decides."""

import pytest
import torch
from hypothesis import given, reject
from hypothesis import strategies as st
from support import Fn
from torch.export import Dim

import fx_trt_converters as fx_trt

pytestmark = pytest.mark.quick
TABLE = torch.arange(9.0)
IDS = torch.tensor([0, 1, -1, 4, -7, 9, 130, 300, -(2**31), 2**32 + 1, 2**63 - 1, -(2**63)])
SHAPES = ((({0: Dim("n", min=3, max=8)}), None),)
SOURCES = [
    "i",
    "torch.arange(n)",
    "torch.arange(1, n)",
    "torch.arange(n - 1, -1, -1)",
    "torch.tensor([0, -3])",
    "x.argsort()",
    "(i > 0).long()",
]
STEPS = [
    *(f"p {op} {other}" for op in ("+", "-", "*", "//", "%") for other in ("2", "-3", "n")),
    *(f"p.to(torch.{name}).long()" for name in ("int32", "int8", "uint8", "bool")),
    "n - 1 - p",
    "-p",
    "p.clamp(min=-3)",
    "p.clamp_max(8)",
    "p.clip(0, n)",
    "p.clamp(4, 1)",
    "p.div(2, rounding_mode='trunc')",
    "p.minimum(torch.tensor(2))",
    "torch.where(p > 1, p, 5)",
    "torch.cat([p, p + 1])",
]


def lookup(source, steps, table):
    def function(x, i):
        scope = {"torch": torch, "TABLE": TABLE, "x": x, "i": i, "n": x.shape[0]}
        for line in (source, *steps):
            scope["p"] = eval(line, scope)
        return eval(table, scope)[scope["p"]] > 2

    return function


def assert_right_at_every_size(function):
    network = fx_trt.convert(Fn(function), (torch.arange(4.0), IDS * 0), SHAPES, verify=False)
    for size in range(3, 9):
        x = torch.arange(float(size)).flip(0)
        assert torch.equal(network.evaluate(x, IDS), function(x, IDS))


@pytest.mark.parametrize(
    ("indices", "table"),
    [
        ("i.clamp(0, n - 1)", "x"),
        ("i.clamp(min=0).clamp(max=8)", "TABLE"),
        ("i.clip(-9, 8)", "TABLE"),
        ("i % n", "x"),
        ("torch.tensor([0, -1])", "x"),
        ("torch.arange(n) // 2", "x"),
        ("n - 1 - torch.arange(0, n, 2)", "x"),
        ("(torch.arange(n)[:, None] - torch.arange(n)).clamp(-4, 4) + 4", "TABLE"),
        ("x.repeat(4).argmax(0, keepdim=True) // 4", "x"),
    ],
)
def test_ordinary_indices_that_are_always_valid(indices, table):
    assert_right_at_every_size(lookup(indices, [], table))


@given(
    st.sampled_from(SOURCES),
    st.lists(st.sampled_from(STEPS), max_size=3),
    st.sampled_from(["x", "TABLE"]),
)
def test_no_proof_is_wrong(source, steps, table):
    function = lookup(source, steps, table)
    try:
        function(torch.arange(4.0), IDS * 0)
    except IndexError:
        reject()  # The model fails on its own examples.
    try:
        assert_right_at_every_size(function)
    except fx_trt.UnsupportedError as error:
        if "bool or 8-bit" not in str(error):
            raise
