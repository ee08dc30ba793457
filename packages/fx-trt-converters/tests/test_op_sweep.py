"""A quick part of the operator sweep: a few samples of entries from every family of converters."""

import re
from pathlib import Path

import op_sweep
import pytest
import support_table
import tensorrt_rtx as trt
import torch

import fx_trt_converters as fx_trt

TABLE = (Path(__file__).parents[1] / "docs" / "operators.md").read_text(encoding="utf-8")
CONVERTING = re.findall(r"`([\w.]+)`", re.search(r"(?s)## Converts \(.*?\n##", TABLE)[0])


@pytest.mark.parametrize("part", range(4))
def test_every_other_entry_that_the_table_lists_still_matches(part):
    names = CONVERTING[2 * part :: 8]
    entries = list(op_sweep.sweep(names, limit=2, builds=0))
    assert len(entries) >= 300 // 8
    assert {entry.name: entry.detail for entry in entries if entry.detail} == {}


def test_what_cannot_convert_is_refused_and_listed_with_its_cause():
    entries = list(op_sweep.sweep(["item", "uniform", "sin"], limit=1))
    assert [entry.status for entry in entries] == ["refused", "refused", "full"]
    page = support_table.render(entries)
    assert "depends on the data (1)\n\n`item`" in page
    assert "## Converts (1)" in page


def test_the_sweep_notices_a_wrong_converter():
    @fx_trt.tensorrt_converter(torch.ops.aten.sin.default)
    def cosine(network, target, args, kwargs, name):
        return network.add_unary(kwargs["input"], trt.UnaryOperation.COS).get_output(0)

    assert next(op_sweep.sweep(["sin"], limit=1, builds=0)).status == "wrong"
