import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader

from dynbuffer import DynamicBufferModule, MemoryBank, gathered
from dynbuffer._bank import sync
from dynbuffer._bank.channel import Channel
from dynbuffer._load.tensors import checksum

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
    pytest.mark.filterwarnings("ignore:TensorFloat32 tensor cores"),
    pytest.mark.filterwarnings("ignore:.*there was no current CUDA context"),
]
FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def bank_of(rows, **columns):
    bank = MemoryBank().cuda()
    bank.append(rows, **columns)
    return bank


def all_distances(queries, rows, metric="euclidean"):
    queries, rows = (t.cpu().double() for t in (queries, rows))
    if metric == "cosine":
        queries, rows = (t / t.norm(dim=1, keepdim=True) for t in (queries, rows))
    distances = torch.stack([(rows - query).norm(dim=1) for query in queries])
    return distances**2 / 2 if metric == "cosine" else distances


@pytest.fixture(params=["float32", "allow_tf32", "fp32_precision", "autocast"])
def _any_precision(request):
    matmul = torch.backends.cuda.matmul
    if request.param == "allow_tf32":
        matmul.allow_tf32 = True
    elif request.param == "fp32_precision":
        if not hasattr(torch.backends, "fp32_precision"):
            pytest.skip("this PyTorch has no fp32_precision")
        matmul.fp32_precision = "tf32"
    with torch.autocast("cuda", enabled=request.param == "autocast"):
        yield
    torch.set_float32_matmul_precision("highest")


def clusters(count, dtype):
    """Rows that a rounded matrix product ranks wrongly."""
    return (torch.randn(count, 64) + 100 * (2 * torch.randint(2, (count, 1)) - 1)).to(dtype)


@pytest.mark.usefixtures("_any_precision")
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_search_is_exact(metric, dtype):
    queries, rows = clusters(5032, dtype).split([32, 5000])
    queries[:4] = rows[-4:]
    truth = all_distances(queries, rows, metric)
    for bank in bank_of(rows), bank_of(rows).cpu():
        distances, indices = bank.search(queries.cuda(), 3, metric)
        assert distances.is_cuda
        for expected in truth.topk(3, largest=False).values, truth.gather(1, indices.cpu()):
            assert_close(distances.cpu().double(), expected, rtol=1e-5, atol=1e-18)


@pytest.mark.usefixtures("_any_precision")
@pytest.mark.parametrize("dtype", FLOATS)
def test_each_pick_of_a_coreset_is_the_farthest_row(dtype):
    rows = clusters(3000, dtype)
    picks = bank_of(rows).coreset(60).tolist()
    assert len(set(picks)) == 60
    distances = all_distances(rows[picks], rows).cummin(0).values
    for earlier, pick in zip(distances, picks[1:], strict=False):
        assert earlier[pick] >= earlier.max() * (1 - 1e-5)


def test_features_from_autocast_join_a_wider_bank_and_are_never_rounded():
    first = torch.rand(3, 8, device="cuda")
    bank = bank_of(first)
    with torch.autocast("cuda"):
        second = first @ first.T @ first
        bank.append(second)
    assert second.dtype == torch.float16
    assert torch.equal(bank.half().rows, torch.cat([first, second.float()]))


@pytest.mark.parametrize(
    ("settings", "is_read", "peak"),
    [
        ((), False, 2.25),
        ((), True, 2.75),
        ((8192, "fifo"), True, 3),
        ((8192, "reservoir"), True, 2),
    ],
)
def test_memory_peaks_are_as_documented(settings, is_read, peak):
    batch = torch.rand(64, 1024, device="cuda")
    before = torch.cuda.memory_allocated()
    bank = MemoryBank(*settings).cuda()
    slack = 2**22  # A few batches, and the allocator's rounding.
    for step in range(400):
        torch.cuda.reset_peak_memory_stats()
        bank.append(batch)
        size = len(bank) * batch[0].nbytes
        if is_read or step == 399:
            assert bank.rows.nbytes == size
        assert torch.cuda.max_memory_allocated() - before <= peak * size + slack
        assert torch.cuda.memory_allocated() - before <= 1.5 * size + slack


def test_search_needs_little_memory():
    bank = bank_of(torch.randn(500_000, 384, device="cuda"))
    queries = torch.randn(256, 384, device="cuda")
    bank.search(queries)  # cuBLAS allocates its workspace.
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    bank.search(queries)
    assert torch.cuda.max_memory_allocated() - before < 100e6


@pytest.mark.usefixtures("_any_precision")
@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64, torch.int64, torch.uint8, torch.bool])
def test_a_checksum_depends_on_the_values_and_not_on_the_device(dtype):
    rows = (100 * torch.rand(3000, 257)).to(dtype)
    assert checksum(rows.cuda()) == checksum(rows)
    edited = rows.cuda().clone()
    edited[1234, 56] = 0
    assert checksum(edited) != checksum(rows)


@pytest.mark.parametrize("policy", ["fifo", "reservoir", "balanced"])
def test_a_run_resumes_on_the_cpu_and_back_on_the_gpu(tmp_path, policy):
    whole = MemoryBank(7, policy)
    bank = MemoryBank(7, policy).cuda()
    for device in "cpu", "cuda", "cpu", "cuda":
        rows = torch.rand(6, 3).half()
        for each in whole, bank:
            each.append(rows, labels=rows.argmax(1))
        torch.save(bank.state_dict(), tmp_path / "bank.pt")
        bank = MemoryBank(7, policy).to(device)
        bank.load_state_dict(torch.load(tmp_path / "bank.pt"))
        assert bank.rows.device.type == bank["labels"].device.type == device
    assert_close(bank.state_dict(), whole.state_dict(), check_device=False, rtol=0, atol=0)
    assert bank.sample(3, torch.Generator("cuda")).rows.is_cuda


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_queue_gives_the_eager_gradients():
    def step(queue, queries):
        loss = (queries @ queue.rows.T).logsumexp(1).mean()
        queue.append(queries)
        return loss

    compiled = torch.compile(step)
    queues = MemoryBank(8).cuda(), MemoryBank(8).cuda()
    for queue in queues:
        queue.append(torch.eye(8))
    for queries in torch.rand(6, 3, 8, device="cuda", requires_grad=True):
        losses = step(queues[0], queries), compiled(queues[1], queries)
        assert_close(*(torch.autograd.grad(loss, queries) for loss in losses))
    assert torch.equal(queues[0].rows, queues[1].rows)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lightning_resumes_and_loads_a_run_in_mixed_precision(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Collector(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(1, 2)
            self.bank = MemoryBank()

        def training_step(self, batch):
            features = self.linear(batch)
            self.bank.append(features, ids=batch[:, 0].long())
            assert self.bank.rows.is_cuda
            return (features @ self.bank.rows.T).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    options = {"accelerator": "gpu", "devices": 1, "precision": "bf16-mixed", "logger": False}
    path = None
    for epochs in 1, 2:
        run = lightning.Trainer(max_epochs=epochs, default_root_dir=tmp_path, **options)
        run.fit(Collector(), DataLoader(torch.arange(8.0)[:, None], 2), ckpt_path=path)
        path = run.checkpoint_callback.best_model_path
    bank = Collector.load_from_checkpoint(path).bank
    assert (bank["ids"].tolist(), bank.rows.dtype) == (2 * list(range(8)), torch.bfloat16)


def train_on_one_gpu(rank, folder):
    torch.cuda.init()
    for settings in (), (5, "fifo"), (5, "reservoir"), (5, "balanced"):
        model = nn.Linear(2, 2)
        model.bank = MemoryBank(*settings)
        alone = MemoryBank(*settings, local=True)
        ddp = DistributedDataParallel(model.cuda())
        for step in range(4):
            batches = torch.rand(5, 2, device="cuda").split([step + 1, 4 - step])
            model.bank.append(batches[rank], labels=batches[rank].argmax(1))
            alone.append(torch.cat(batches), labels=torch.cat(batches).argmax(1))
            (ddp(batches[rank]) @ model.bank.rows.T).sum().backward()
        assert_close(model.state_dict()["bank.rows"], alone.rows.cuda())
        model.bank.keep(model.bank.coreset(3))
        assert_close(model.bank.rows.cpu(), alone.rows[alone.coreset(3)])


def test_two_gloo_ranks_train_under_ddp(on_ranks):
    on_ranks(2, train_on_one_gpu)


def differ_on_one_gpu(rank, folder):
    rows = torch.full((2, 3), float(rank), device="cuda")
    with pytest.raises(ValueError, match="passed different rows"):
        MemoryBank().cuda().rows = rows
    bank = bank_of(rows)
    if rank:
        bank.load_state_dict({**bank.state_dict(), "rows": -bank.rows})
    with pytest.raises(ValueError, match="hold different banks"):
        bank.append(rows)
    moved = MemoryBank()
    moved.append(rows)
    moved.rows.data = moved.rows.cuda()  # As FSDP moves a buffer. That is no edit.
    assert moved.state_dict()["rows"].is_cuda
    local = MemoryBank(local=True).cuda()
    local.append(rows)
    with gathered(local):
        assert local.state_dict()["rows"][:, 0].tolist() == [0, 0, 1, 1]


def test_two_gloo_ranks_notice_that_they_differ(on_ranks):
    on_ranks(2, differ_on_one_gpu)


def use_nccl_alone(rank, folder):
    group = dist.new_group(backend="nccl")
    rows = torch.rand(3, 2, device="cuda").bfloat16()
    model = nn.Linear(2, 2)
    model.bank = MemoryBank(group=group)
    ddp = DistributedDataParallel(model.cuda(), process_group=group)
    model.bank.append(rows)
    ddp(model.bank.rows.float()).sum().backward()
    assert_close(model.state_dict()["bank.rows"], rows)

    channel = Channel(group)  # A bank skips it on one rank, and NCCL needs a GPU for each rank.
    batch = {"rows": rows, "flags": rows[:, 0] > 0.5}
    with channel.meeting("append"):
        assert_close(sync.gathered_batch(channel, model.bank._state, batch), batch)
    assert "_nccl" in vars(channel)


def test_rows_travel_over_an_nccl_group_of_one_rank(on_ranks):
    on_ranks(1, use_nccl_alone)


@pytest.mark.parametrize("settings", [(), (5, "fifo"), (5, "reservoir")])
def test_a_bank_on_the_gpu_equals_one_on_the_cpu(settings):
    host = MemoryBank(*settings)
    device = MemoryBank(*settings).cuda()
    for batch in torch.rand(30, 3, 8):
        host.append(batch, ids=batch.argmax(1))
        device.append(batch, ids=batch.argmax(1).cuda())
    for bank in host, device:
        bank.keep([3, 1])
    assert all(buffer.is_cuda for buffer in device.buffers())
    assert_close(device.search(batch.cuda(), 2), host.search(batch, 2), check_device=False)
    assert device.coreset(2).tolist() == host.coreset(2).tolist()
    assert_close(device.state_dict(), host.state_dict(), check_device=False)


def test_buffers_stay_on_the_modules_device():
    module = DynamicBufferModule()
    module.register_buffer("a", torch.empty(0))
    module.register_buffer("b", None)
    module.cuda().load_state_dict({"a": torch.ones(2), "b": torch.ones(3)})
    assert module.a.is_cuda
    assert module.b.is_cuda


def test_record_stream_protects_rows_that_another_stream_reads():
    queue = MemoryBank(1024).cuda()
    side = torch.cuda.Stream()
    queue.append(torch.ones(1024, 1024))
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)
        total = queue.rows.sum()
    queue.rows.record_stream(side)
    for _ in range(4):
        queue.append(torch.zeros(1024, 1024, device="cuda"))
    torch.cuda.synchronize()
    assert total.item() == 1024 * 1024


def gather_over_nccl(rank, folder):
    bank = MemoryBank(group=dist.new_group(backend="nccl")).to(f"cuda:{rank}")
    bank.append(torch.full((rank + 1,), rank))
    assert bank.rows.tolist() == [0, 1, 1]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two NVIDIA GPUs")
def test_collectives_use_the_banks_device(on_ranks):
    on_ranks(2, gather_over_nccl)
