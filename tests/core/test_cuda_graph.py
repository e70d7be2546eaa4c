from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
import torch

from earsweep.core import cuda_graph
from earsweep.core.cuda_graph import Replayed

pytestmark = pytest.mark.quick

CUDA = torch.device("cuda:0")


def work(a, b):
    return (a @ b.T).relu_()[:, :1] + 1


def pair(rows, device=CUDA):
    return torch.randn(2, rows, 4).to(device).unbind()


def test_each_call_gives_its_own_result(device):
    run, inputs = Replayed(work, device), [pair(rows, device) for rows in (3, 3, 5, 3, 5)]
    with torch.inference_mode():
        found = [run(*inputs[0])]
    found += [run(*each) for each in inputs[1:]]
    torch.testing.assert_close(found, [work(*each) for each in inputs])
    assert run.enabled == (device == CUDA)


def test_only_a_new_shape_makes_the_host_wait(gpu, monkeypatch):
    monkeypatch.setattr(cuda_graph, "MAX_GRAPHS", 2)
    run, inputs = Replayed(work, CUDA), [pair(rows) for rows in (3, 3, 5, 3, 5, 7)]
    gpu.counts.clear()
    for each in inputs:
        run(*each)
    names = ("graph captures", "graph replays", "host waits", "pools emptied")
    assert [gpu.counts[name] for name in names] == [2, 5, 2, 0]


@pytest.mark.parametrize("fault", ["waits", "changes", "disabled"])
def test_what_cannot_be_captured_runs_eagerly_for_good(fault, gpu):
    calls = count()

    def function(x):
        return x * float(x.max()) if fault == "waits" else x + (next(calls) == 1 and fault == "changes")

    run, values = Replayed(function, CUDA, fault != "disabled"), torch.ones(2, device=CUDA)
    assert [run(values).tolist() for _ in range(3)] == [[1, 1]] * 3
    assert not run.enabled and gpu.counts["graph replays"] == (fault == "changes")


def test_running_out_of_memory_in_a_capture_is_raised_and_can_be_tried_again(gpu):
    sizes = iter([1, 2**30, 1, 1])
    run = Replayed(lambda x: x + torch.empty(next(sizes), device=CUDA).zero_(), CUDA)
    gpu.capacity[0] = gpu.allocated[0] + 10**6
    with pytest.raises(torch.OutOfMemoryError):
        run(torch.ones(1, device=CUDA))
    assert run(torch.ones(1, device=CUDA)).item() == 1 and gpu.counts["graph replays"] == 1


@pytest.mark.gpu
def test_threads_on_their_own_streams_can_share_a_graph():
    run = Replayed(lambda x: x * 2, CUDA)

    def double(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            return run(torch.full((1,), float(number), device=CUDA)).item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(double, range(20))) == list(range(0, 40, 2))


def test_a_simulated_capture_runs_nothing_and_keeps_no_intermediates(gpu):
    values, graph = torch.ones(1000, device=CUDA), torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match="non-default"):
        graph.capture_begin()
    torch.cuda.synchronize()
    before = gpu.allocated[0]
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        output = values.add_(1)
        for _ in range(20):
            output = output + 1
        graph.capture_end()
        assert output.isnan().all() and values.max() == 1
        graph.replay()
        assert output.min() == 22 and values.min() == 2
    assert gpu.peak[0] - before <= 5 * values.nbytes
