import copy
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from graph_logger import Graph, RecordingError, capture, compare, guard, log_graph, record

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
]


def test_capture_keeps_the_cuda_generator():
    x = torch.ones(8, device="cuda")
    before = torch.cuda.get_rng_state()
    capture(nn.Dropout(), x)
    assert torch.equal(torch.cuda.get_rng_state(), before)


@pytest.mark.parametrize("draws", [False, True])
def test_a_thread_that_draws_on_the_device_gets_no_number_twice(draws):
    asked, answered, numbers = threading.Event(), threading.Event(), []

    def prefetch():
        answered.set()
        asked.wait(60)
        numbers.append(torch.rand(8, device="cuda"))
        answered.set()

    def ask(*_):
        torch.manual_seed(9)
        asked.set()
        answered.wait(60)

    # Attention and an LSTM count as random ops even without dropout.
    model = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 8, 0.5 * draws), nn.LSTM(8, 8)).cuda()
    model.register_forward_pre_hook(ask)
    x = torch.ones(4, 2, 8, device="cuda")
    torch.manual_seed(0)
    thread = threading.Thread(target=prefetch, daemon=True)
    thread.start()
    answered.wait(60)
    answered.clear()
    if draws:
        with pytest.raises(RecordingError, match="draws random numbers on an accelerator"):
            capture(model, x)
    else:
        assert capture(model, x).flops > 0
    thread.join()
    numbers.append(torch.rand(8, device="cuda"))
    torch.manual_seed(0)
    torch.testing.assert_close(numbers, [torch.rand(8, device="cuda") for _ in range(2)])


def test_a_measured_step_equals_a_plain_one():
    model, x = nn.Linear(8, 4).cuda(), torch.randn(2, 8, device="cuda")
    plain = copy.deepcopy(model)
    plain(x).sum().backward()
    with record(model, measure=True) as recording:
        model(x).sum().backward()
    assert torch.equal(model.weight.grad, plain.weight.grad)
    assert (recording.graph.nodes[1].output_bytes, recording.graph.findings) == (32, ())


def test_a_bad_gradient_is_found_on_the_devices_backward_thread():
    model = nn.Linear(8, 4).cuda()
    with record(model, measure=True) as recording:
        (model(torch.ones(8, device="cuda")) * 0).sqrt().sum().backward()
    assert ["backward pass of sqrt" in f.message for f in recording.graph.warnings] == [True]


def test_a_guarded_step_waits_for_the_device_once():
    model, x = nn.Linear(8, 4).cuda(), torch.ones(2, 8, device="cuda")
    optimizer = torch.optim.SGD(model.parameters())

    @guard(model, strict=True)
    def step(x):
        loss = model(x.log()).sum()
        loss.backward()
        optimizer.step()
        return loss

    step(x)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as waits:
            step(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 1
    step(-x)
    assert step.failure.warnings[0].message == "NaN begins at log"


@pytest.mark.parametrize("kernel", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_the_flops_of_each_attention_kernel(kernel):
    model = nn.Linear(64, 64, device="cuda", dtype=torch.bfloat16)
    x = torch.randn(2, 4, 128, 64, device="cuda", dtype=torch.bfloat16)
    with sdpa_kernel(getattr(SDPBackend, kernel)):
        plain = F.scaled_dot_product_attention(model(x), x, x)
        with record(model, measure=True) as recording:
            result = F.scaled_dot_product_attention(model(x), x, x)
            result.sum().backward()
    assert torch.equal(result, plain)
    assert recording.graph.flops == 2 * x.numel() * 64 + 4 * x.numel() * 128
    assert not any(node.uncounted for node in recording.graph.nodes)


@pytest.mark.parametrize(
    ("layer", "shape", "products"),
    [
        (partial(nn.LSTM, 8, 16, 2), (5, 3, 8), 15 * 4 * 16 * (24 + 32)),
        (partial(nn.GRU, 8, 16, bidirectional=True), (5, 3, 8), 15 * 2 * 3 * 16 * 24),
        (partial(nn.Conv2d, 4, 6, 3), (2, 4, 7, 7), 2 * 6 * 25 * 4 * 9),
        (partial(nn.ConvTranspose2d, 4, 6, 3), (2, 4, 7, 7), 2 * 4 * 49 * 6 * 9),
        (partial(nn.BatchNorm2d, 4), (2, 4, 7, 7), 0),
    ],
    ids=["lstm", "gru", "convolution", "transposed", "batch_norm"],
)
def test_a_cudnn_layer_has_the_graph_that_it_has_on_the_cpu(layer, shape, products):
    model, x = layer(), torch.randn(shape)
    on_cpu = capture(model, x)
    before = copy.deepcopy(model.cuda().state_dict())
    graph = capture(model, x.cuda())
    assert (graph.flops, graph.warnings) == (2 * products, ())
    assert [node.op for node in graph.nodes] == [node.op for node in on_cpu.nodes]
    assert not any(node.uncounted for node in graph.nodes)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=["float32", "autocast"])
@pytest.mark.parametrize("kind", ["perceptron", "transformer", "convolutions", "lstm"])
def test_the_peak_is_the_allocators(kind, dtype):
    if kind == "perceptron":
        model = nn.Sequential(nn.Linear(256, 4096), nn.GELU(), nn.Linear(4096, 256))
    elif kind == "transformer":
        model = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 4, batch_first=True), 4)
    elif kind == "convolutions":
        block = partial(nn.Conv1d, 256, 256, 3, padding=1)
        model = nn.Sequential(
            *(nn.Sequential(block(), nn.BatchNorm1d(256), nn.ReLU()) for _ in range(12))
        )
    else:
        model = nn.LSTM(256, 256, 4)
    model, x = model.cuda(), torch.randn(64, 256, 256, device="cuda")

    def step():
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            result = model(x)
        (result[0] if kind == "lstm" else result).float().square().mean().backward()

    step()  # cuBLAS allocates its workspace once.
    model.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    expected = torch.cuda.max_memory_allocated() - before
    model.zero_grad()
    with record(model, measure=True) as recording:
        step()
    print(f"{kind}, {dtype}: {recording.graph.peak_bytes} bytes against {expected}")
    assert recording.graph.memory.device == str(x.device)
    assert recording.graph.peak_bytes == pytest.approx(expected, rel=0.1)


def test_an_ops_time_ends_when_the_device_has_done_its_work():
    model = nn.Linear(8192, 8192, device="cuda")
    x = torch.randn(8192, 8192, device="cuda")
    model(x).sum().backward()
    with record(model, measure=True) as recording:
        model(x).sum().backward()
    linear = recording.graph.nodes[1]
    # No GPU does 10**15 FLOPs a second in float32, and load can only make a time longer.
    assert min(linear.seconds, linear.backward_seconds) > linear.flops / 1e15


class Recurrent(nn.Module):
    """Uses cuDNN's batch norm and LSTM, and the CUDA generator."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm = nn.BatchNorm1d(4)
        self.lstm = nn.LSTM(8, 8, 2, dropout=dropout)

    def forward(self, x):
        return F.dropout(self.lstm(self.norm(x))[0])


def trained(
    model, *, guarded, scale=None, bad_at=None, steps=5, between=lambda *_: None, **options
):
    """The step function, and all that a short run leaves behind."""
    torch.manual_seed(1)
    optimizer = torch.optim.AdamW(model.parameters(), **options)
    scaler = torch.amp.GradScaler("cuda", init_scale=scale or 1, enabled=bool(scale))

    def step(x, target):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16, enabled=bool(scale)):
            loss = model(x).square().mean()
        loss = loss + target.log()  # This may spoil the loss, and spoils no gradient.
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss

    step = guard(model, strict=True)(step) if guarded else step
    for number in range(steps):
        x = torch.randn(6, 4, 8, device="cuda")
        step(x, torch.tensor(-1.0 if number == bad_at else 1.0, device="cuda"))
        between(model, x)
    state = optimizer.state_dict()["state"]
    return step, (model.state_dict(), state, scaler.get_scale(), torch.cuda.get_rng_state())


def pair(build):
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(build().cuda())
    return models


@pytest.mark.parametrize(
    ("dropout", "options"),
    [(0, {"foreach": True}), (0, {"fused": True}), (0, {"fused": True, "scale": 4.0}), (0.5, {})],
    ids=["foreach", "fused", "fused_and_scaled", "cudnn_dropout"],
)
def test_a_replay_leaves_the_run_as_it_was(dropout, options):
    model, plain = pair(partial(Recurrent, dropout))
    step, state = trained(model, guarded=True, bad_at=2, **options)
    expected = trained(plain, guarded=False, bad_at=2, **options)[1]
    torch.testing.assert_close(state, expected, rtol=0, atol=0)
    assert step.failure.occasion == "step 2"
    assert [finding.message for finding in step.failure.warnings] == ["NaN begins at log"]


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_capture_between_steps_leaves_the_run_as_it_was(dropout):
    model, plain = pair(partial(Recurrent, dropout))
    state = trained(model, guarded=False, between=lambda *call: log_graph(capture(*call), "."))[1]
    torch.testing.assert_close(state, trained(plain, guarded=False)[1], rtol=0, atol=0)


@pytest.mark.parametrize("fused", [False, True])
def test_the_steps_that_a_scaler_skips_are_no_failure(fused):
    model, plain = pair(partial(nn.Linear, 8, 8))
    options = {"scale": 2.0**34, "steps": 24, "fused": fused}
    step, state = trained(model, guarded=True, **options)
    assert state[2] < 2.0**26  # More than eight overflows in a row, and so a replay.
    assert step.failure is None
    torch.testing.assert_close(state, trained(plain, guarded=False, **options)[1], rtol=0, atol=0)


@pytest.mark.parametrize("option", ["foreach", "fused"])
def test_the_optimizers_state_is_measured(option):
    model = nn.Linear(64, 64, device="cuda")
    optimizer = torch.optim.Adam(model.parameters(), **{option: True})
    with record(model, measure=True) as recording:
        model(torch.ones(64, device="cuda")).sum().backward()
        optimizer.step()
    memory = recording.graph.memory
    assert memory.optimizer_bytes == pytest.approx(2 * memory.parameter_bytes, abs=8)
    assert [node.op for node in recording.graph.nodes] == [
        "input",
        "linear",
        "output",
        "sum",
        "output",
    ]


def test_running_out_of_memory_is_reported_at_its_op():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1 << 14)).cuda()

    @guard(model, strict=True)
    def step(x):
        model(x).sum().backward()

    step(torch.ones(2, 8, device="cuda"))
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + (1 << 30)
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            step(torch.ones(1 << 17, 8, device="cuda"))  # The result would take 8 GB.
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert [finding.kind for finding in step.failure.warnings] == ["error"]
    last = step.failure.nodes[-1]
    assert (last.op, last.module) == ("linear", "1")
    assert last.error.startswith("OutOfMemoryError: CUDA out of memory")


BAD_INDEX = """
import sys, torch
from graph_logger import guard, record

model = torch.nn.Sequential(torch.nn.Embedding(4, 8), torch.nn.Linear(8, 8)).cuda()
optimizer = torch.optim.SGD(model.parameters())

def step(x):
    loss = model(x + 0).sum()
    loss.backward()
    optimizer.step()
    return loss

good, bad = torch.tensor([[1], [9]], device="cuda")
if sys.argv[1] == "guard":
    step = guard(model, name="graph")(step)
    for x in (good, bad, good):
        step(x).item()
else:
    try:
        with record(model, measure=True) as recording:
            step(bad).item()
    finally:
        recording.graph.save("graph_failure.json")
"""


@pytest.mark.parametrize("way", ["guard", "record"])
def test_a_device_side_assert_reaches_the_user_and_blames_no_other_op(way):
    Path("run.py").write_text(BAD_INDEX)  # The error leaves its process without a usable device.
    run = subprocess.run([sys.executable, "run.py", way], capture_output=True, text=True)
    print(run.stderr)
    assert run.returncode == 1
    assert "CUDA error" in run.stderr
    assert "During handling" not in run.stderr
    assert "GraphLoggerWarning" not in run.stderr
    graph = Graph.load("graph_failure.json")
    print(graph)
    if way == "guard":
        assert graph.occasion == "step 1"
        assert "not replayed" in graph.warnings[0].message
    else:
        assert (graph.nodes[-1].op, graph.nodes[-1].module) == ("embedding", "0")


def test_a_tensor_on_the_wrong_device_is_reported_at_its_op():
    model = nn.Sequential(nn.Linear(8, 8).cuda(), nn.Linear(8, 8))
    with pytest.raises(RuntimeError, match="same device") as raised:
        capture(model, torch.ones(2, 8, device="cuda"))
    last = raised.value.graph.nodes[-1]
    assert (last.op, last.module) == ("linear", "1")
    assert "same device" in last.error


def test_compare_finds_the_op_on_the_device():
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.LayerNorm(8), nn.Linear(8, 8)).cuda()
    port, x = copy.deepcopy(model), torch.randn(16, 8, device="cuda")
    assert compare(model, port, x).warnings == ()
    port[2].eps = 1e-4  # Far less than TF32's rounding would hide.
    assert [each.name.split()[0] for each in compare(model, port, x).warnings] == ["2"]


def test_compare_takes_cudnn_for_no_difference_from_the_cpu():
    model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3))
    assert compare(model, copy.deepcopy(model).cuda(), torch.randn(8, 64, 32, 32)).warnings == ()


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_lightning_trains_the_same_and_logs_both_graphs(precision):
    from lightning_support import Classifier, batches, trainer

    from graph_logger import GraphLogger

    class Spoiled(Classifier):
        def training_step(self, batch, batch_idx):
            term = torch.tensor(-1.0 if batch_idx == 2 else 1.0, device=self.device).log()
            return super().training_step(batch, batch_idx) + term

    callback = GraphLogger(measure=True, strict=True)
    states = []
    for callbacks in ([callback], []):
        torch.manual_seed(0)
        model = Spoiled()
        trainer(*callbacks, accelerator="gpu", devices=1, precision=precision).fit(model, batches())
        states.append(model.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert callback.graph.memory.device.startswith("cuda")
    assert callback.graph.backward_seconds is not None
    assert callback.failure.warnings[0].message == "NaN begins at log"


@pytest.mark.filterwarnings("ignore:TensorFloat32", "ignore::DeprecationWarning")
@pytest.mark.parametrize("backend", ["inductor", "cudagraphs"])
def test_a_compiled_run_is_replayed_and_trains_the_same(backend):
    torch.compiler.reset()
    models = pair(lambda: nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 8)))
    model, plain = (torch.compile(each, backend=backend) for each in models)
    trained(torch.compile(copy.deepcopy(models[0]), backend=backend), guarded=False)
    step, state = trained(model, guarded=True, bad_at=3)
    torch.testing.assert_close(state, trained(plain, guarded=False)[1], rtol=0, atol=0)
    assert step.failure.warnings[0].message == "NaN begins at log"
    assert capture(model, torch.ones(2, 8, device="cuda")).flops == 2 * 2 * 2 * 64
