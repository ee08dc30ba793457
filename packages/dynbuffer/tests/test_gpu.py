import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from dynbuffer import DynamicBufferModule, MemoryBank

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
]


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
