import numpy as np
import pytest
import torch
import zarr
from PIL import Image

import earsweep
from earsweep import EarsweepError
from earsweep.features.handcrafted import sift
from earsweep.scoring.sift import Matcher
from earsweep.store.run import RunFolder
from tests.support import metrics

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(("model", "shape"), [("lbp", (8, 8, 59)), ("hog", (7, 7, 36))])
def test_histograms_score_by_chi_square_under_any_plan(ears, tmp_path, device, model, shape):
    job = {"model": model, "size": 48, "device": device}
    earsweep.extract(ears, **job, out=tmp_path / "x.zarr")
    stored = zarr.open_array(tmp_path / "x.zarr" / "layers" / model)[:]
    assert stored.shape == (60, *shape) == (60, *earsweep.layers(model)[0].shape)

    whole = earsweep.sweep(ears, **job, norms="all", out=tmp_path / "whole")
    split = earsweep.sweep(tmp_path / "x.zarr", memory="450kB", device=device, out=tmp_path / "split")
    assert RunFolder(split.out).record()["passes"] > 1
    assert [row.norm for row in whole.rows] == ["chi-square"] and whole.rows[0].eer < 0.4
    for run in map(RunFolder, (whole.out, split.out)):
        p, q = stored.reshape(60, -1).astype(float)[run.trials().pairs.T]
        expected = -((p - q) ** 2 / np.where(p + q > 0, p + q, 1)).sum(1)
        np.testing.assert_allclose(run.load_row(0)[1].trial_scores, expected, rtol=1e-5)


def test_sift_keeps_matches_that_move_together():
    coarse = np.random.default_rng(0).integers(256, size=(2, 30, 30), dtype=np.uint8)
    first, other = (
        np.asarray(Image.fromarray(c).resize((160, 160), Image.BICUBIC).convert("RGB")) for c in coarse
    )
    shuffled = np.roll(first, (80, 80), (0, 1))  # four parts, each moved another way
    templates = sift(
        torch.tensor(np.stack([first, np.roll(first, 4, 1), shuffled, other, first * 0])), 200
    ).flatten(1)
    pairs = np.array([[0, row] for row in range(5)])

    def scores(angle, length, pairs=pairs):
        return Matcher(0.8, angle, length).pairwise(templates, templates, pairs).tolist()

    same, moved, scrambled, unlike, blank = scores(4, 0.15)
    assert same == 1 and moved > 0.7 and unlike < 0.05 and blank == 0
    assert scrambled < 0.3 and scores(180, 9)[2] > 2 * scrambled
    assert scores(4, 0.15, pairs[:, ::-1]) == scores(4, 0.15)


def test_sift_scores_only_the_trial_list_of_a_large_set(ears, tmp_path, monkeypatch, caplog):
    job = {"model": "sift", "size": 96, "device": "cpu", "memory": "2MB"}
    whole = earsweep.sweep(ears, **job, out=tmp_path / "whole")
    monkeypatch.setattr("earsweep.scoring.sift.MAX_PAIRS", 1000)
    listed = earsweep.sweep(ears, **job, out=tmp_path / "listed")
    assert whole.rows[0].exact and whole.rows[0].rank1 is not None and not whole.rows[0].flat
    assert not listed.rows[0].exact and "only the trial list" in caplog.text
    np.testing.assert_array_equal(metrics(whole), metrics(listed))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"centre": True}, "--centre"),
        ({"size": 8}, "16 px"),
        ({"hog_overlap": 2}, "--hog-block"),
        ({"precision": "fp16"}, "8-bit"),
    ],
)
def test_settings_that_do_not_suit_are_refused(ears, tmp_path, settings, cause):
    with pytest.raises(EarsweepError, match=cause):
        earsweep.sweep(ears, model="hog", out=tmp_path, **settings)
