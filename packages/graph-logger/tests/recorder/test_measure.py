import gc
import itertools
import weakref

import pytest
import torch
from support import Lambda, assert_nothing_left, measured, only
from torch import nn
from torch.utils.checkpoint import checkpoint

from graph_logger import capture, record
from graph_logger.recorder.measuring import meter, timing

pytestmark = pytest.mark.quick


def test_nothing_is_measured_unless_asked():
    graph = capture(nn.Linear(4, 2), torch.ones(4))
    node = graph.nodes[1]
    assert (graph.seconds, node.output_bytes, node.saved_bytes, node.output_range) == (None,) * 4


def test_the_clock_runs_only_during_the_op(monkeypatch):
    now = [0.0]

    def costing(seconds, function):
        def slow(*args):
            now[0] += seconds
            return function(*args)

        return slow

    class Slow(torch.Tensor):
        __torch_function__ = classmethod(costing(3, torch.Tensor.__torch_function__.__func__))

    monkeypatch.setattr(timing, "perf_counter", lambda: now[0])
    monkeypatch.setattr(meter, "summary", costing(100, meter.summary))
    graph = measured(lambda m, x: x.sin().cos(), torch.ones(2).as_subclass(Slow))
    assert [node.seconds for node in graph.nodes] == [None, 3, 3, None]
    assert graph.seconds == 6


def test_bytes_and_ranges():
    weight = nn.Parameter(torch.tensor([[-1.0, 0.5, 3]]))
    graph = measured(lambda m: (m.weight.double() * 2).t().relu_(), weight=weight)
    assert [node.output_bytes for node in graph.nodes] == [24, 24, 0, 0, None]
    ranges = [node.output_range for node in graph.nodes]
    assert ranges == [(-1, 3), (-2, 6), (-2, 6), (0, 6), (0, 6)]


@pytest.mark.quick
@pytest.mark.parametrize(
    "target",
    [
        lambda m, label: label,
        lambda m, label: label.item(),
        lambda m, label: torch.tensor(label.tolist()),
        lambda m, label: torch.from_numpy(label.numpy().copy()),
        lambda m, label: m.queue.copy_(label),
        lambda m, label: label * m.layers[1].weight[0],
    ],
    ids=["tensor", "number", "list", "array", "buffer", "scaled"],
)
def test_no_range_gives_a_value_of_the_batch_away(target):
    layers = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.ReLU())
    graph = measured(
        lambda m, x, label: (m.layers(x) - target(m, label)).sum(),
        torch.randn(3, 2),
        torch.rand(1) + 7000,
        layers=layers,
        queue=nn.Buffer(torch.zeros(1)),
    )
    ranges = {node.op: node.output_range for node in graph.nodes if node.output_range}
    assert ranges.keys() - {"getitem"} == {"linear", "batch_norm", "relu"}


def test_saved_bytes_add_up_to_what_autograd_saves():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True)
    model = nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3), nn.ReLU(inplace=True), layer)
    x, saved = torch.randn(2, 3, 8), {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(x)
    for held in itertools.chain(model.parameters(), model.buffers()):
        saved.pop(held.untyped_storage().data_ptr(), None)
    with record(model, measure=True) as recording:
        model(x)
    total = sum(node.saved_bytes or 0 for node in recording.graph.nodes)
    assert total == sum(storage.nbytes() for storage in saved.values()) > 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_keeps_no_activation_and_runs_no_more_often(reentrant):
    runs = []

    def block(h):
        runs.append(1)
        return h.sin().exp()

    x = torch.ones(100, requires_grad=True)
    graph = measured(lambda m, x: checkpoint(block, x, use_reentrant=reentrant).sum(), x)
    assert len(runs) == 2
    assert only(graph, op="sin").saved_bytes == 0
    assert only(graph, op="exp").saved_bytes == (400 if reentrant else 0)  # The block's input.


def test_autograd_still_refuses_a_saved_tensor_that_was_changed():
    model = Lambda(lambda m, x: x.exp().add_(1))
    with pytest.raises(RuntimeError, match="inplace operation"), record(model, measure=True):
        model(torch.ones(2, requires_grad=True)).sum().backward()


def test_no_tensor_and_no_hook_outlives_the_block():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    gc.disable()
    try:
        with record(model, measure=True) as recording:
            output = model(torch.ones(4))
        output.backward(torch.full((4,), torch.nan))
        storage = weakref.ref(output.untyped_storage())
        del output
        assert storage() is None
    finally:
        gc.enable()
    assert recording.graph.findings == ()
    assert_nothing_left(model)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda x: x > 0, (0, 1)),
        (lambda x: x.to(torch.bfloat16), (-1, 2)),
        (lambda x: x.to(torch.float8_e4m3fn), (-1, 2)),
        (lambda x: torch.complex(x, x * 2).conj(), (-4, 2)),
        (lambda x: x[:, None].expand(2, 10**12), (-1, 2)),
        (lambda x: torch.vmap(torch.neg)(x), (-2, 1)),
        (lambda x: x[:0], None),
        (lambda x: x.to("meta"), None),
        (lambda x: x.to_sparse(), (-1, 2)),
        (lambda x: torch.empty_like(x), None),
    ],
)
def test_ranges_of_unusual_tensors(make, expected):
    weight = nn.Parameter(torch.tensor([-1.0, 2]), requires_grad=False)
    graph = measured(lambda m: make(m.weight), weight=weight)
    assert graph.nodes[-2].output_range == expected


def test_the_table_shows_the_measurements_by_module():
    model = nn.Sequential(nn.Linear(100, 50), nn.Sigmoid())
    nn.init.zeros_(model[0].weight)
    nn.init.zeros_(model[0].bias)
    with record(model, measure=True) as recording:
        model(torch.ones(10, 100))
    lines = [" ".join(line.split()) for line in str(recording.graph).splitlines()]
    assert lines[4].endswith("Calls Time Kept for backward Held at peak Range")
    assert lines[5].endswith("s 4 kB 2 kB 0 to 0")
    assert lines[6].endswith("s 2 kB 2 kB 0.5 to 0.5")
