"""A sweep on the GPU equals the CPU's. Each planted fault must fail that check, or be caught and named."""

import numpy as np
import pytest
import torch

import earsweep
from earsweep.scoring import comparator, tiles
from earsweep.store.run import RunFolder
from tests.simulated_gpu import Fault
from tests.support import TinyNet

cupy_ops = pytest.importorskip("earsweep_kernels.cupy_ops")

# Under `channel` these layers have 18,816 values, which is wide, and under `spatial-mean` 6.
JOB = {"model": TinyNet(), "size": 112, "layers": "act,add", "decoder": "pillow"}


@pytest.fixture(scope="module")
def on_cpu(ears, tmp_path_factory):
    return earsweep.sweep(ears, device="cpu", out=tmp_path_factory.mktemp("cpu"), **JOB)


@pytest.fixture
def check(on_cpu, ears, tmp_path):
    def sweep_and_compare(product="cupy"):
        result = earsweep.sweep(ears, device="cuda", out=tmp_path, **JOB)
        for (ours, scores), (theirs, expected) in zip(
            *(RunFolder(r.out).all_rows() for r in (result, on_cpu)), strict=True
        ):
            assert abs(ours.eer - theirs.eer) <= 0.001 and abs(ours.rank1 - theirs.rank1) <= 0.005, "figures"
            assert np.abs(scores.trial_scores - expected.trial_scores).max() < 1e-4, "figures"
        used = RunFolder(tmp_path).record()["backends"]
        assert (used["pack"], used["product"], used["sort"]) == ("triton", product, "cupy"), "a twin ran"

    return sweep_and_compare


def plant_in_gemm(monkeypatch, change):
    real = cupy_ops.gemm_calls
    monkeypatch.setattr(cupy_ops, "gemm_calls", lambda *given: (change(list(call)) for call in real(*given)))


@pytest.mark.gpu
def test_with_no_fault_the_check_passes(check):
    check()


def test_a_device_mix_fails(gpu, check, monkeypatch):
    monkeypatch.setattr(tiles, "to_device", lambda values, device: torch.as_tensor(values))
    with pytest.raises(Fault, match="on the same device"):
        check()


def test_a_missing_event_fails(gpu, check, monkeypatch):
    monkeypatch.setattr(torch.cuda.Stream, "wait_event", lambda stream, event: None)
    with pytest.raises(Fault, match="an event is missing"):
        check()


def test_a_transposed_gemm_ex_fails(rechecked, check, monkeypatch):
    plant_in_gemm(monkeypatch, lambda call: [call[1], call[0], *call[2:]])
    with pytest.raises(Fault, match=r"leading dimension|illegal memory access"):
        check()


def test_a_gemm_ex_that_gives_the_transpose_fails_its_self_check(rechecked, check, monkeypatch, caplog):
    def swapped(call):
        if call[2] == call[3]:  # only a square fits either way
            call[6:9], call[9:12] = call[9:12], call[6:9]
        else:
            call[2:4] = [min(call[2:4])] * 2
        return call

    plant_in_gemm(monkeypatch, swapped)
    with pytest.raises(AssertionError, match="a twin ran"):
        check()
    assert "Using torch in place of product_cupy" in caplog.text


def test_fp16_on_a_narrow_template_fails(gpu, check, monkeypatch):
    monkeypatch.setattr(comparator, "MAX_NARROW", 0)
    with pytest.raises(AssertionError, match="figures"):
        check()


def test_a_product_that_is_wrong_only_at_the_jobs_tiles_is_replaced(rechecked, check, monkeypatch, caplog):
    plant_in_gemm(monkeypatch, lambda call: [*call[:4], call[4] // 2, *call[5:]] if call[2] == 60 else call)
    check(product="torch")
    assert caplog.text.count("Using torch in place of product_cupy") == 1


def test_a_product_that_goes_wrong_after_its_checks_stops_the_row(gpu, check, monkeypatch, tmp_path):
    def compute(tile, templates, out, add):
        real(tile, templates, out, add)
        out.mul_(1 if templates.values.dtype == torch.float16 else 0.99)

    real = tiles.BlockTile.compute
    monkeypatch.setattr(tiles.BlockTile, "compute", compute)
    with pytest.raises(earsweep.EarsweepError, match=r"`act`: the product \(cupy\) is off by 0\.01"):
        check()
    assert [row.norm for row in RunFolder(tmp_path).finished_rows(4).values()] == ["channel"]


def test_a_pack_that_is_wrong_only_at_a_layers_shape_stops_the_row(rechecked, check, monkeypatch):
    from earsweep_kernels import pack_triton as module

    def pack_triton(slices, out, lengths=None):
        real(slices.roll(int(slices.shape[2] == 56 * 56), 2), out, lengths)

    real = module.pack_triton
    monkeypatch.setattr(module, "pack_triton", pack_triton)
    with pytest.raises(earsweep.EarsweepError, match=r"`act`: the pack \(triton\) is off by"):
        check()
