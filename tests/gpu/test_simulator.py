"""The simulated GPU refuses what a real one would refuse or get wrong, and counts what it says it counts."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.simulated_gpu import Fault, simulated_gpu

pytestmark = pytest.mark.usefixtures("gpu")


def on_gpu(*values):
    return torch.tensor(values, device="cuda")


def test_values_are_real_and_the_device_follows_them_through_views_ops_and_threads():
    values = on_gpu(1.0, 2.0, 3.0)
    with ThreadPoolExecutor(1) as pool:
        doubled = pool.submit(lambda: values[1:] * 2).result()
    assert doubled.device == torch.device("cuda:0") and doubled.cpu().numpy().tolist() == [4, 6]
    assert not doubled.cpu().is_cuda and torch.empty(3, device="cuda").isnan().all()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda values: values + torch.ones(2),
        lambda values: torch.cat([values, torch.ones(2)]),
        lambda values: torch.ones(3)[values.long()],
        lambda values: torch.zeros(()).add_(values[0]),
        lambda values: values.index_select(0, torch.tensor([0])),
        lambda values: values + values.to("cuda:1"),
        lambda values: values.numpy(),
        lambda values: values.to("cpu", non_blocking=True).numpy(),
    ],
)
def test_mixed_devices_and_unfinished_copies_are_refused(mistake):
    with simulated_gpu(devices=2), pytest.raises(Fault):
        mistake(on_gpu(0.0, 1.0))


@pytest.mark.parametrize("writes", [False, True])
def test_two_streams_need_an_event(writes):
    values, side = on_gpu(1.0).mul_(2), torch.cuda.Stream()
    if writes:  # after a read
        torch.cuda.synchronize()
        values.sum()
    ready, use = torch.cuda.current_stream().record_event(), values.zero_ if writes else values.sum
    with torch.cuda.stream(side):
        with pytest.raises(Fault, match="an event is missing"):
            use()
        side.wait_event(ready)
        use()
    side.synchronize()


def test_memory_must_outlive_another_streams_work():
    with pytest.raises(Fault, match="was freed"), simulated_gpu():
        values = on_gpu(1.0)
        with torch.cuda.stream(torch.cuda.Stream()):
            values.sum()
        del values
        gc.collect()


def test_memory_runs_out_and_comes_back():
    with simulated_gpu(memory=1000):
        held = torch.ones(200, device="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            held + 1
        del held
        assert torch.ones(200, device="cuda").sum() == 200


@pytest.mark.parametrize(
    ("work", "waits"),
    [
        (lambda values: (values * 2)[:1].sum(), 0),
        (lambda values: torch.ones(2).pin_memory().to("cuda", non_blocking=True), 0),
        (lambda values: torch.ones(2).to("cuda"), 1),
        (lambda values: values[[0]], 1),
        (lambda values: values[values > 0], 1),
        (lambda values: (values.sum().item(), values.cpu(), bool(values[0]), values.nonzero()), 4),
    ],
)
def test_host_waits_are_counted(gpu, work, waits):
    values, before = on_gpu(0.0, 1.0), gpu.counts["host waits"]
    work(values)
    assert gpu.counts["host waits"] - before == waits
