"""Any plan must give the scores and figures of the plain definition."""

import numpy as np
import pytest
import torch

from earsweep import EarsweepError
from earsweep.allpairs import executor
from earsweep.allpairs.plan import plan_passes
from earsweep.allpairs.steps import Item
from earsweep.core import tuning
from earsweep.core.norms import NORMS
from earsweep.core.timing import Stopwatch
from earsweep.data.pairs import AllPairs, FirstSecond, ListedPairs, listed, numbered_pairs
from earsweep.data.trials import trial_list
from earsweep.features.layer import Layer
from earsweep.scoring.backend import choose_backend
from earsweep.scoring.cosine import Cosine
from earsweep.scoring.list_tile import ListTile
from earsweep.scoring.reducers import AllScores
from tests.support import plain_metrics, plain_scores

CPU = choose_backend(torch.device("cpu"))


class Fixed:
    def __init__(self, values, device):
        self.values, self.device, self.fed = values, device, []

    def feed(self, layers, samples, start, sink):
        self.fed += samples.tolist()
        sink(layers[0], start, torch.as_tensor(self.values[samples], device=self.device))


def prepare(values, protocol, budget, backend=CPU, norms=NORMS, channel_axis=0, centred=False):
    layer = Layer("layer", "", values.shape[1:], channel_axis, 0, 0, 1, True, 0)
    items = [Item(layer, Cosine.of(layer, norm, centred)) for norm in norms]
    made, source = plan_passes(items, protocol, layer.values, budget, backend), Fixed(values, backend.device)
    return made, source, executor.Executor(made, source, Stopwatch(backend.device))


def people(seed, count, subjects, shape=(11, 5, 7)):
    random = np.random.default_rng(seed)
    labels = random.integers(subjects, size=count)
    values = random.normal(size=(count, *shape)) + 0.3 * random.normal(size=(subjects, *shape))[labels]
    values[random.random(values.shape[:2]) < 0.2] = 0  # dead channels
    return (np.sort(labels) if seed % 2 else labels), values.astype(np.float32)


def plain_cmc(labels, pairs, scores):
    matrix = np.full((len(labels), len(labels)), -np.inf)
    matrix[tuple(pairs.T)] = matrix[tuple(pairs.T[::-1])] = scores
    subjects, own = np.unique(labels, return_inverse=True)
    best = np.stack([matrix[:, labels == subject].max(1) for subject in subjects], 1)
    ranks = np.array(
        [(row >= row[mine]).sum() for row, mine in zip(best, own, strict=True) if row[mine] > -np.inf]
    )
    return [(ranks <= rank).mean() for rank in range(1, min(100, len(subjects)) + 1)]


def check(run, values, protocol, tolerance=2e-6, centred=False):
    trials, norms = trial_list(protocol), []
    for scored in run:
        norms.append(scored.item.comparator.norm)
        expected = plain_scores(values, norms[-1], centred)[tuple(trials.pairs.T)]
        np.testing.assert_allclose(scored.trial_scores, expected, atol=tolerance)
        exact = plain_metrics(trials.genuine, scored.trial_scores)
        assert (scored.roc.eer, scored.roc.auc) == pytest.approx(exact, abs=1e-12)
        a, b = (scored.trial_scores[mask].astype(float) for mask in (trials.genuine, ~trials.genuine))
        d_prime = (a.mean() - b.mean()) / np.sqrt((a.var() + b.var()) / 2)
        assert scored.metrics["d_prime"] == pytest.approx(d_prime, abs=1e-4)
        if type(protocol) is AllPairs:
            expected = plain_cmc(protocol.subjects, trials.pairs, scored.trial_scores)
            np.testing.assert_allclose(scored.cmc, expected)
        else:
            assert not len(scored.cmc)
    assert sorted(norms) == sorted(NORMS)


def column(labels, values, seed):
    return np.random.default_rng(seed).integers(values, size=len(labels))


def same(labels):
    return AllPairs(labels).masked(np.where(np.arange(len(labels)) == 1, -1, np.arange(len(labels)) % 2))


def different(labels):
    return AllPairs(labels).masked(None, [column(labels, 4, 1), column(labels, 5, 2)])


def listed_pairs(labels):
    return listed(FirstSecond(labels))


PROTOCOLS = [AllPairs, FirstSecond, same, different, listed_pairs]


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(tuning, "TILE", tuning.PerDevice((16, 2), (16, 2)))
    monkeypatch.setattr(tuning, "STRIP_HEIGHTS", tuning.PerDevice(None, range(16, 49, 8)))


@pytest.mark.parametrize(
    ("protocol", "seed"),
    [(kind, seed) for kind in PROTOCOLS for seed in (range(8) if kind is AllPairs else (0, 1, 3, 6))],
)
def test_tiles_of_any_set_give_the_exact_figures(small_tiles, tune, device, protocol, seed):
    if seed % 3 == 0:
        tune(BAND=8, MAX_DIAGONAL=0)
    labels, values = people(
        seed, [9, 16, 65, 130][seed % 4], subjects=[2, 40][seed // 4] if seed % 4 > 1 else 3
    )
    made, _, run = prepare(values, protocol(labels), 10**8, choose_backend(device))
    assert len(made.blocks) > 1 or len(labels) <= 16 or protocol is listed_pairs
    check(run, values, protocol(labels))


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize(("budget", "by_images"), [(3_300_000, False), (2_150_000, True)])
def test_a_split_layer_gives_the_exact_figures(small_tiles, device, seed, budget, by_images):
    labels, values = people(seed, 400, 200, (11, 9, 11))
    made, _, run = prepare(values, AllPairs(labels), budget, choose_backend(device))
    assert made.peak <= budget and any(step.column_passes > 1 or len(step.groups) > 1 for step in made.steps)
    assert any(len(step.groups) > 1 for step in made.steps) == by_images
    check(run, values, AllPairs(labels))


@pytest.mark.parametrize("gather_cost", [-1, 10**6])
def test_a_pair_list_is_split_too_and_runs_only_its_own_images(tune, gather_cost):
    tune(GATHER_COST=gather_cost, SQUARE=100)
    labels, values = people(0, 700, 5)
    pairs = np.random.default_rng(0).integers(350, size=(3000, 2)) * 2
    pairs[:600, 0] = 0  # one image with more partners than a patch has columns
    protocol = ListedPairs(labels, pairs[pairs[:, 0] != pairs[:, 1]])
    made, source, run = prepare(values, protocol, 800_000)
    patches = ListTile(protocol, trial_list(protocol), CPU)._patches
    assert {isinstance(rows, slice) for _, rows, *_ in patches} == {gather_cost > 0}
    check(run, values, protocol)
    assert any(step.column_passes > 1 for step in made.steps) and set(source.fed) == set(pairs.ravel())


@pytest.mark.gpu
@pytest.mark.parametrize("budget", [10**8, 3_000_000])
def test_wide_channels_last_templates_in_half_precision_give_the_same_scores(budget):
    labels, values = people(0, 60, 4, (11, 40, 41))
    half = choose_backend(torch.device("cuda:0"))
    made, _, run = prepare(np.moveaxis(values, 1, 3), AllPairs(labels), budget, half, channel_axis=2)
    assert any(step.column_passes > 1 for step in made.steps) == (budget < 10**8)
    check(run, values, AllPairs(labels), 5e-5)


def test_equal_scores_of_a_vector_stay_tied_across_tiles(small_tiles):
    labels, values = people(1, 90, 6, (7,))
    made, _, (scored,) = prepare(values, AllPairs(labels), 10**8, norms=["channel"])
    assert len(made.blocks) > 1 and len(np.unique(scored.trial_scores)) <= 15  # -7/7 to 7/7


@pytest.mark.parametrize("fault", [np.nan, np.inf])
@pytest.mark.parametrize("row", [0, 4])  # in a genuine pair, and in impostor pairs alone
def test_a_nan_score_is_an_error(fault, row, device):
    values = people(0, 5, 2)[1]
    values[row, 0, 0, 0] = fault
    with pytest.raises(EarsweepError, match="NaN or infinite"):
        list(prepare(values, AllPairs(np.array([0, 0, 1, 1, 2])), 10**8, choose_backend(device))[2])


@pytest.mark.parametrize(
    ("protocol", "budget"), [(AllPairs, 10**8), (AllPairs, 2_150_000), (FirstSecond, 10**8), ("few", 10**8)]
)
def test_centring_uses_everyones_mean_under_any_plan(small_tiles, device, protocol, budget):
    labels, values = people(0, 400, 200, (11, 9, 11))
    values += 1
    pairs = (
        ListedPairs(labels, listed(FirstSecond(labels)).pairs[:600:3])
        if protocol == "few"
        else protocol(labels)
    )
    made, _, run = prepare(values, pairs, budget, choose_backend(device), centred=True)
    assert any(step.mean_images for step in made.steps) == (protocol == "few" or budget < 10**8)
    check(run, values, pairs, 1e-5, centred=True)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_all_scores_come_in_the_order_of_the_numbered_pairs(small_tiles, device, protocol):
    labels, values = people(0, 130, 9)
    pairs = protocol(labels)
    made, _, run = prepare(values, pairs, 10**8, choose_backend(device), norms=["whole"])
    scores = np.full(pairs.total, np.nan, np.float32)
    run.reduce_into({made.steps[0].items[0]: AllScores(scores)})
    listed = np.concatenate([batch for _, batch in numbered_pairs(pairs, 100)])
    np.testing.assert_allclose(scores, plain_scores(values, "whole")[tuple(listed.T)], atol=1e-3)
