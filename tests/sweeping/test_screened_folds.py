"""`--screen` sees everyone, so each fold of the nested EER has finalists of its own."""

import numpy as np
import pytest
from PIL import Image
from torch import nn

import earsweep
from earsweep import EarsweepError
from earsweep.evaluation.fusion import person_folds
from earsweep.store.run import RunFolder
from earsweep.store.summaries import FusionFolder
from earsweep.sweeping import screen

PEOPLE = np.array([f"{number:02d}" for number in range(30)])
FOLDS = person_folds(PEOPLE)


class Line(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number = number

    def forward(self, images):
        return images[:, :, self.number].flatten(1) * 1


class Lines(nn.Module):
    """Each layer is one line of pixels, so on noise all are equally good."""

    def __init__(self):
        super().__init__()
        self.lines = nn.ModuleList(map(Line, range(16)))

    def forward(self, images):
        return [line(images) for line in self.lines][-1]


def write_noise(root, people, seed):
    random = np.random.default_rng(seed)
    for person in people:
        (root / person).mkdir(parents=True, exist_ok=True)
        images = 128 + 12 * random.normal(size=(16, 16, 3)) + 30 * random.normal(size=(6, 16, 16, 3))
        for number, pixels in enumerate(images.clip(0, 255).astype(np.uint8)):
            Image.fromarray(pixels).save(root / person / f"{number}.png")


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.setattr(screen, "FIRST", 96)
    write_noise(tmp_path / "data", PEOPLE, 0)
    job = {"model": Lines(), "size": 16, "norms": "whole", "orient": "none", "device": "cpu", "keep": 2}
    return lambda name, screen=True: earsweep.sweep(
        tmp_path / "data", out=tmp_path / name, screen=screen, **job
    )


def finalists(result):
    return np.load(result.out / "rows/folds.npz")["allowed"]


def test_a_folds_own_images_do_not_touch_its_finalists_or_its_choice(sweep, tmp_path):
    before = sweep("before")
    write_noise(tmp_path / "data", PEOPLE[FOLDS == 0], 1)
    after = sweep("after")
    assert (finalists(before)[0] == finalists(after)[0]).all() and (
        finalists(before) != finalists(after)
    ).any()
    a, b = (RunFolder(each.out).record()["folds"][0] for each in (before, after))
    assert a["layer"] == b["layer"] and a["eer"] != b["eer"]


def test_a_fold_is_measured_with_its_own_row_even_if_screening_dropped_it(sweep, tmp_path):
    screened, whole = sweep("screened"), sweep("whole", screen=False)
    folds = RunFolder(screened.out).record()["folds"]
    assert {line["layer"] for line in folds} - {row.layer for row in screened.rows if row.exact}
    trials, rows = RunFolder(whole.out).trials(), RunFolder(whole.out).all_rows()
    scores = {row.layer: stored.trial_scores for row, stored in rows}
    for fold, line in enumerate(folds):
        own, inside = scores[line["layer"]], (FOLDS[trials.people] == fold).all(1)
        expected = earsweep.eer(genuine=own[inside & trials.genuine], impostor=own[inside & ~trials.genuine])
        assert line["eer"] == pytest.approx(expected)
    (difference,) = earsweep.compare(screened.out, whole.out, out=tmp_path / "c").differences
    assert difference.difference == pytest.approx(screened.eer_nested - whole.eer_nested)


def test_a_run_without_the_folds_finalists_opens_and_gets_them_from_its_command(sweep, tmp_path):
    first = sweep("run")
    (first.out / "rows/folds.npz").unlink()
    assert "run the `sweep` command again" in earsweep.report(first.out).read_text()
    best = min((row for row in first.rows if row.exact), key=lambda row: row.eer)
    with pytest.raises(EarsweepError, match="--screen chose its rows on all people"):
        earsweep.compare(first.out, f"{first.out}:{best.layer}:whole", out=tmp_path / "c")
    again = sweep("run")
    assert (again.rows, again.eer_nested, again.rows_reused) == (
        first.rows,
        first.eer_nested,
        len(first.rows),
    )


def test_a_fusion_gives_each_fold_its_own_finalists(sweep, tmp_path):
    run = sweep("run")
    fused = earsweep.fuse(run.out, out=tmp_path / "fused")
    labels = np.array([row.label for row in run.rows])
    assert fused.top[0].layers == "+".join(row.label for row in run.rows if row.exact)
    chosen = [line["layers"] for line in FusionFolder(fused.out).record()["folds"]]
    assert chosen == ["+".join(labels[own]) for own in finalists(run)] and len(set(chosen)) > 1
    assert fused.eer_nested_single == run.eer_nested
    (difference,) = earsweep.compare(run.out, fused.out, out=tmp_path / "c").differences
    assert difference.difference == pytest.approx(run.eer_nested - fused.eer_nested)
