"""Wide templates on a GPU: centred codes in int8 or fp16, against float64."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from earsweep import EarsweepError
from earsweep.allpairs import executor
from earsweep.allpairs.executor import Executor
from earsweep.allpairs.plan import plan_passes
from earsweep.allpairs.steps import Item
from earsweep.core.timing import Stopwatch
from earsweep.data.pairs import AllPairs, FirstSecond, ListedPairs, numbered_pairs
from earsweep.features.layer import TemplateSource
from earsweep.scoring import comparator, quantiser
from earsweep.scoring.backend import choose_backend
from earsweep.scoring.cosine import Cosine
from earsweep.scoring.grid import cut_triangle
from earsweep.scoring.reducers import AllScores
from tests.simulated_gpu import arithmetic

cupy_ops = pytest.importorskip("earsweep_kernels.cupy_ops")
pytestmark = pytest.mark.gpu

GPU = torch.device("cuda:0")


def similar(count, width, spread):
    """Positive features that differ little, as an early layer's do. They say nothing about the subject."""
    random = np.random.default_rng(0)
    return (1 + random.random(width) + spread * random.normal(size=(count, width))).astype(np.float32)


def planned(features, protocol, budget=10**9, grid=None, **changes):
    source = TemplateSource(features, GPU)
    item = Item(source.layer, Cosine.of(source.layer, "whole"))
    plan = plan_passes([item], protocol, source.layer.values, budget, choose_backend(GPU), grid=grid)
    return Executor(replace(plan, **changes), source, Stopwatch(GPU)), item


def errors(features, protocol, **options):
    """Each pair's error against float64, as a share of the scores' standard deviation, and the scores."""
    scorer, item = planned(features, protocol, **options)
    found = np.full(protocol.total, np.nan, np.float32)
    scorer.reduce_into({item: AllScores(found)})
    units = features / np.linalg.norm(features.astype(float), axis=1, keepdims=True)
    pairs = np.concatenate([pairs for _, pairs in numbered_pairs(protocol, protocol.total)])
    exact = (units @ units.T)[tuple(pairs.T)]
    return (found - exact) / exact.std(), found


@pytest.fixture
def dtypes(monkeypatch):
    """The dtypes of the codes that tiles are computed from."""
    used, real = set(), quantiser.Quantiser.__iter__
    monkeypatch.setattr(quantiser.Quantiser, "__iter__", lambda self: used.add(self.dtype) or real(self))
    return used


@pytest.fixture
def allow(monkeypatch):
    return lambda noise: monkeypatch.setattr(executor, "allowed_noise", lambda protocol: noise)


@pytest.fixture
def all_wide(monkeypatch):
    monkeypatch.setattr(comparator, "MAX_NARROW", 0)


SUBJECTS = np.arange(75) % 15
PROTOCOLS = {
    "strips": (AllPairs(SUBJECTS), None),
    "blocks": (AllPairs(SUBJECTS), cut_triangle(AllPairs(SUBJECTS), 16, 32, 8)),
    "first-second": (FirstSecond(SUBJECTS), None),
    "list": (ListedPairs(SUBJECTS, np.stack(np.triu_indices(75, 1), 1)[::7]), None),
}


@pytest.mark.parametrize(("noise", "dtype", "limit"), [(1, torch.int8, 0.07), (0, torch.float16, 0.02)])
@pytest.mark.parametrize("name", PROTOCOLS)
@pytest.mark.parametrize("options", [{}, {"code_block": 1024, "summed": 900}, {"budget": 600_000}])
def test_every_kind_of_tile_gives_float64s_scores(
    all_wide, allow, dtypes, noise, dtype, limit, name, options
):
    allow(noise)
    protocol, grid = PROTOCOLS[name]
    found, _ = errors(similar(75, 4100, 1), protocol, grid=grid, **options)
    assert dtypes == {dtype} and np.abs(found).max() < limit


def test_int8_scores_do_not_depend_on_the_tiles(all_wide, allow):
    allow(1)
    features = similar(75, 4100, 1)
    strips, blocks = (
        errors(features, protocol, grid=grid)[1] for protocol, grid in [*PROTOCOLS.values()][:2]
    )
    np.testing.assert_array_equal(strips, blocks)


@pytest.mark.parametrize("codes", ["int8", "fp16", "none"])
def test_truncated_sums_do_not_flatter_the_genuine_pairs(gpu, allow, monkeypatch, codes):
    """Genuine pairs lie in small tiles, whose sums are split and so truncated less."""
    monkeypatch.setattr(arithmetic, "MULTIPROCESSORS", 2)
    allow(codes == "int8")
    if codes == "none":
        monkeypatch.setattr(Executor, "_operands", lambda self, item, templates, first: [templates])
    features, protocol = similar(384, 32768, 0.3), AllPairs(np.arange(384) // 4)
    grid = cut_triangle(protocol, 384, 384, 32)
    (on_gpu,), _ = planned(features, protocol, grid=grid)
    units = features / np.linalg.norm(features.astype(float), axis=1, keepdims=True)
    a, b = np.triu_indices(384, 1)
    scores, is_genuine = (units @ units.T)[a, b], a // 4 == b // 4
    auc = np.searchsorted(np.sort(scores[~is_genuine]), scores[is_genuine]).mean() / (~is_genuine).sum()
    gain = on_gpu.roc.auc - auc
    assert gain > 0.02 if codes == "none" else abs(gain) < 0.001


@pytest.mark.parametrize(("spike", "dtype"), [(0, torch.int8), (50, torch.float16)])
def test_int8_is_used_only_where_its_noise_is_small(all_wide, allow, dtypes, spike, dtype):
    allow(quantiser.MAX_NOISE)
    features = similar(75, 4100, 1)
    features[np.arange(75), np.arange(75)] += spike  # it leaves few codes for the other values
    found, _ = errors(features, AllPairs(SUBJECTS))
    assert dtypes == {dtype} and found.std() < quantiser.MAX_NOISE


def test_a_small_set_allows_less_noise_and_a_pair_list_none():
    earvn, earvn_6 = (quantiser.allowed_noise(AllPairs(np.arange(164 * each) // each)) for each in (173, 6))
    assert (earvn, earvn_6) == (0.03, pytest.approx(0.00123))
    assert quantiser.allowed_noise(PROTOCOLS["list"][0]) == 0


@pytest.mark.parametrize(("noise", "limit"), [(quantiser.MAX_NOISE, 0.001), (np.inf, 0.03)])
def test_orthogonal_blank_and_equal_templates_raise_no_false_alarm(all_wide, allow, noise, limit):
    allow(noise)
    features = np.eye(75, 4100, dtype=np.float32)
    features[:30:2], features[40:50] = 0, similar(1, 4100, 0)
    (scored,), _ = planned(features, AllPairs(SUBJECTS))
    assert (scored.trial_scores.min(), scored.trial_scores.max()) == pytest.approx((0, 1), abs=limit)


@pytest.mark.parametrize("noise", [0, np.inf])
def test_a_nan_stops_the_row(all_wide, allow, noise):
    allow(noise)
    features = similar(300, 64, 1)
    features[1, 7] = np.nan  # outside the sample that gives the mean
    with pytest.raises(EarsweepError, match="holds NaN"):
        list(planned(features, AllPairs(np.arange(300) // 5))[0])


def test_int8_sums_that_are_wrong_at_the_jobs_row_length_are_not_used(
    gpu, allow, dtypes, monkeypatch, caplog
):
    def calls(a, b, out, add):
        for call in real(a, b, out, add):
            yield (*call[:4], call[4] - 16 * (a.stride(0) == 131072), *call[5:])

    allow(1)
    real = cupy_ops.gemm_calls
    monkeypatch.setattr(cupy_ops, "gemm_calls", calls)
    found, _ = errors(similar(12, 140_000, 1), AllPairs(np.arange(12) // 3))
    assert dtypes == {torch.float16} and np.abs(found).max() < 0.02
    assert "in place of product_cupy" in caplog.text


def test_a_card_without_int8_tensor_cores_takes_fp16(gpu, all_wide, allow, dtypes, monkeypatch):
    allow(1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (7, 0))
    errors(similar(75, 4100, 1), AllPairs(SUBJECTS))
    assert dtypes == {torch.float16}


def test_a_correction_that_goes_wrong_after_its_check_stops_the_row(gpu, allow, monkeypatch):
    def blocks(self, templates, dtype):
        for codes in real(self, templates, dtype):
            codes.factors[:, 1] *= 1.01
            yield codes

    allow(1)
    real = quantiser.Quantiser._blocks
    monkeypatch.setattr(quantiser.Quantiser, "_blocks", blocks)
    with pytest.raises(EarsweepError, match=r"the product \(cupy\) is off by"):
        list(planned(similar(75, 20_000, 1), AllPairs(SUBJECTS))[0])
