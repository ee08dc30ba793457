import json
import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Lambda, only, trace
from torch import nn

from graph_logger import capture, diff, record
from graph_logger.cli import main
from graph_logger.formats.json_file import to_json

pytestmark = pytest.mark.quick

USES = [
    lambda x, value: x + torch.tensor([[value, value]]).sum(),
    lambda x, value: x * value,
    lambda x, value: x.add(x, alpha=value),
    lambda x, value: x.new_full((2,), value),
    lambda x, value: x.clone().index_fill_(0, torch.as_tensor([0]), value),
    lambda x, value: x.clone().__setitem__(0, value) or x,
]


@settings(max_examples=40)
@given(
    st.sampled_from(USES),
    st.sampled_from(["item", "tolist", "derived", "argument", "block"]),
    st.sampled_from([int, float]),
)
def test_no_number_of_the_batch_is_in_the_graph(use, route, kind):
    secret = kind("73519")
    x = torch.full((2,), secret)
    reads = {
        "item": lambda x: x[0].item(),
        "tolist": lambda x: x.tolist()[1],
        "derived": lambda x: x[0].item() * 10,
    }
    if route == "argument":
        graph = capture(Lambda(lambda m, x, row: use(x, row["age"])), x, {"age": secret})
    elif route == "block":
        with record(nn.Identity()) as recording:
            use(x, secret)
        graph = recording.graph
    else:
        graph = trace(lambda m, x: use(x, reads[route](x)), x)
    assert "73519" not in to_json(graph)


def test_literals_settings_and_sizes_stay():
    def forward(m, x):
        x = x * x.max().item()
        return m.drop(x.div(0.125).view(x.shape[1], -1).pow(m.power))

    graph = trace(forward, torch.ones(3, 17), drop=nn.Dropout(0.3), power=2.5)
    shown = [only(graph, op=op).arguments for op in ("mul", "div", "view", "pow")]
    assert shown == ["<item_1>", "0.125", "17, -1", "2.5"]
    assert only(graph, op="dropout").arguments.startswith("p=0.3")


def test_a_configuration_stays_and_a_batchs_index_is_no_data():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.config = SimpleNamespace(scale=0.375)

        def forward(self, x, batch_idx):
            return (x / math.sqrt(16)).add(x.max().item()) * self.config.scale

    graph = capture(Scaled(), torch.ones(2), 3)
    shown = [only(graph, op=op).arguments for op in ("div", "add", "mul")]
    assert shown == ["4.0", "<item_1>", "0.375"]


def test_diff_sees_a_change_at_the_end_of_a_long_list():
    def padded(last):
        return trace(lambda m, x: x.split([1] * 13 + [last, 3 - last])[0], torch.ones(16))

    assert only(padded(1), op="split").arguments != only(padded(2), op="split").arguments


def test_diff_does_not_call_graphs_the_same_whose_numbers_it_cannot_see(capsys):
    for name, power in (("a.json", 1), ("b.json", 2)):
        trace(lambda m, x, power=power: x * x.max().item() ** power, torch.rand(2)).save(name)
    assert main(["diff", "a.json", "b.json"]) == 1
    assert "1 op whose numbers may be data and could not be compared" in capsys.readouterr().out
    assert main(["diff", "a.json", "b.json", "--json", "--ignore-shapes"]) == 1
    verdict = json.loads(capsys.readouterr().out)
    assert (verdict["same"], [each["kind"] for each in verdict["changes"]]) == (None, ["unknown"])


@settings(max_examples=60)
@given(
    st.sampled_from(
        [
            lambda m, x, row: x / x.max().item(),
            lambda m, x, row: x * x.long().sum().item(),
            lambda m, x, row: x.add(x, alpha=row["weight"]),
            lambda m, x, row: x + torch.tensor(row["values"]),
            lambda m, x, row: torch.tensor(x.tolist()),
        ]
    ),
    st.lists(st.integers(0, 400), min_size=2, max_size=2),
)
def test_batches_compare_as_equal_where_a_number_comes_straight_from_them(forward, values):
    rows = [{"weight": value / 3, "values": [value, 1, 0]} for value in values]
    graphs = [capture(Lambda(forward), torch.tensor(row["values"]).float(), row) for row in rows]
    assert diff(*graphs) == []


def test_another_source_is_a_change_and_a_changed_list_is_unknown():
    def graph(forward):
        return capture(Lambda(forward), torch.ones(2), {"a": 0.5, "b": 0.25, "list": [0.5, 1.5]})

    changes = diff(graph(lambda m, x, row: x * row["a"]), graph(lambda m, x, row: x * row["b"]))
    assert [change.kind for change in changes] == ["changed"]
    plain = graph(lambda m, x, row: x * torch.tensor(row["list"]))
    turned = graph(lambda m, x, row: row["list"].reverse() or x * torch.tensor(row["list"]))
    assert [change.kind for change in diff(plain, turned)] == ["unknown"]


def shifted(x, fill=-100):
    return nn.functional.pad(x, (0, 1), value=fill)


def test_a_default_in_a_signature_stays():
    graph = trace(lambda m, x: shifted(x * x.max().item()), torch.ones(2))
    assert only(graph, op="pad").arguments.endswith("value=-100")


@pytest.mark.quick
def test_a_key_is_shown_only_if_it_stands_in_the_code():
    name = "nairolF"[::-1]

    def forward(model, batch):
        total = batch["pixel/values"] + batch[name] + batch[90210] + model.seen[name]
        return {"total": total * batch["weights"][name], name: total}

    batch = {key: torch.ones(1) for key in ("pixel/values", name, 90210)}
    model = Lambda(forward, seen={name: torch.ones(1)})
    graph = capture(model, batch=batch | {"weights": {name: 0.25 + len(name)}})
    assert [node.name for node in graph.nodes if node.name] == [
        *("batch['pixel/values']", "batch[#1]", "batch[#2]"),
        *("seen[#0]", "output.total", "output[#1]"),
    ]
    assert name not in graph.save("graph.json").read_text()


@pytest.mark.quick
def test_the_words_of_comments_and_numbers_do_not_make_a_key_known():
    # Neither asthma nor 10, 0 and 1 are keys here. Each is written backwards below.
    keys = [key[::-1] for key in ("amhtsa", "1.0.0.01", "+", "sdi_tupni", "slebal")]
    keys[2] *= 3

    class Sum(torch.nn.Module):
        def forward(self, batch=None, **others):
            return sum((batch or others).values())

    def names(*args, **kwargs):
        return [node.name for node in capture(Sum(), *args, **kwargs).nodes if node.kind == "input"]

    batch = {key: torch.ones(1) for key in keys}
    assert names(batch) == [f"batch[#{i}]" for i in range(3)] + [f"batch.{k}" for k in keys[3:]]
    assert names(**batch) == [f"kwargs[#{i}]" for i in range(3)] + keys[3:]
    assert [name[::-1] for name in names(spelled=torch.ones(1))] == ["delleps"]


@pytest.mark.quick
def test_a_key_is_shown_when_the_code_has_no_source():
    code = compile("lambda model, batch: batch['wxyz'] + 1", "<stdin>", "eval")
    model = type("Typed", (torch.nn.Module,), {"forward": eval(code)})()
    assert capture(model, {"WXYZ".lower(): torch.ones(1)}).nodes[0].name == "batch.wxyz"
