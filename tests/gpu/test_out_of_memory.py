import numpy as np
import pytest
import torch
from PIL import Image

import earsweep
from earsweep.core.batches import retry_on_oom
from earsweep.core.device import is_out_of_memory
from earsweep.data.reading import read_samples
from earsweep.imaging.image import read_image
from earsweep.imaging.readers import View
from earsweep.imaging.stream import Stream, dali_decoder
from earsweep.pipeline.cluster import Workers
from earsweep.store.run import RunFolder
from tests.simulated_gpu import environment, simulated_gpu
from tests.support import metrics

DALI = (
    "Critical error in pipeline:\nError in MIXED operator:\n{}\nCurrent pipeline object is no longer valid."
)
DALI_ERRORS = [
    RuntimeError(DALI.format("Can't allocate 129499136 bytes on device 0.")),
    RuntimeError(DALI.format("Error in thread 3: CUDA allocation failed")),
    RuntimeError(DALI.format('NVJPEG error "5" : NVJPEG_STATUS_ALLOCATOR_FAILURE')),
    MemoryError("std::bad_alloc"),
]


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        MemoryError(),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        Exception("CUDA_ERROR_OUT_OF_MEMORY"),
        Exception("cudaErrorMemoryAllocation"),
        *DALI_ERRORS,
    ],
    ids=repr,
)
def test_every_form_is_retried_with_half_the_size(error):
    def work(size):
        if size > 2:
            raise error
        return size

    assert retry_on_oom(work, 8, "batch", 1) == 2


def test_other_errors_are_not_taken_for_it():
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access was encountered"))
    assert not is_out_of_memory(earsweep.EarsweepError("out_of_memory/1.jpg: not an image"))


def test_cupys_pool_is_freed_before_a_retry(gpu):
    cupy_ops = pytest.importorskip("earsweep_kernels.cupy_ops")
    with simulated_gpu(memory=10_000):
        cupy_ops.sort_cupy(torch.ones(1000, device="cuda"))
        assert len(retry_on_oom(lambda size: torch.ones(size, device="cuda"), 4000, "batch", 1)) == 2000


def test_a_sweep_whose_budget_is_too_large_shrinks_and_keeps_its_figures(gpu, ears, job, tmp_path, caplog):
    job |= {"device": "cuda", "size": 112, "layers": "act,add", "memory": "4GB"}
    roomy = earsweep.sweep(ears, **job | {"out": tmp_path / "roomy"})
    with simulated_gpu(memory=20 * 10**6):
        cramped = earsweep.sweep(ears, **job | {"memory": "400MB"})
    assert "half the budget" in caplog.text
    np.testing.assert_allclose(metrics(cramped), metrics(roomy), atol=1e-3)
    with (
        simulated_gpu(memory=10**5),
        pytest.raises(earsweep.EarsweepError, match="ran out of memory on cuda:0"),
    ):
        earsweep.sweep(ears, **job, overwrite=True)


@pytest.mark.parametrize("error", DALI_ERRORS, ids=range(len(DALI_ERRORS)))
def test_dali_takes_fewer_files_and_blames_none(ears, monkeypatch, error):
    pytest.importorskip("nvidia.dali")
    from earsweep.imaging.dali import DaliPipeline

    stream, real = Stream(dali_decoder(torch.device("cpu"), 8), 8), DaliPipeline.result

    def with_room_for(most):
        def result(pipeline, request):
            if len(request.files) > most and request.geometry[0, 3, 0] == 32:  # the probe is smaller
                raise error
            return real(pipeline, request)

        monkeypatch.setattr(DaliPipeline, "result", result)
        (batch,) = stream(read_samples(ears), range(8), [View(32)])
        return batch.pixels[View(32)]

    assert torch.equal(with_room_for(8), with_room_for(2)) and not stream.decoder.pillow_fallbacks
    with pytest.raises(type(error)):
        with_room_for(0)


def test_pillow_blames_no_file_either(ears, monkeypatch):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(Image.Image, "copy", fail)
    with pytest.raises(MemoryError):
        read_image(ears / "001/1.jpg")


@pytest.mark.parametrize(
    ("device", "count", "share"), [("cuda", 2, 700), ("cuda", 3, 300), ("cuda:1", 2, 300), ("cpu", 2, 300)]
)
def test_workers_on_one_device_share_its_budget(gpu, device, count, share):
    with simulated_gpu(devices=2):
        assert Workers(None, count, True, device).memory_per_worker(800, pixels=100) == share


def test_two_workers_on_the_second_gpu_give_its_figures_within_half_its_memory(
    gpu, ears, job, tmp_path, monkeypatch
):
    pytest.importorskip("distributed")
    for name, value in environment(10**9, devices=2).items():
        monkeypatch.setenv(name, value)
    sent, real = [], Workers.map
    monkeypatch.setattr(
        Workers, "map", lambda self, given, *rest: sent.append(given) or real(self, given, *rest)
    )
    with simulated_gpu(10**9, devices=2):
        one = earsweep.sweep(ears, **job | {"device": "cuda:1", "out": tmp_path / "one"})
        two = earsweep.sweep(ears, workers=2, **job | {"device": "cuda:1"})
    assert sent[0].memory <= RunFolder(one.out).record()["settings"]["memory"] / 2
    np.testing.assert_allclose(metrics(two), metrics(one), atol=1e-6)
