"""`--dry-run` of the commands that run other commands."""

import pytest

import earsweep
from earsweep import EarsweepError
from tests.support import call

SMALL = {"size": 32, "orient": "none", "random_weights": True, "decoder": "pillow"}
STUDY = {"cnns": "test_resnet", "vits": "test_vit", "handcrafted": "hog", "norms": "channel", **SMALL}
TABLE = {"archs": "test_resnet", "rows": "resize", "epochs": 2, "include_training": True, **SMALL}


def test_a_studys_estimate_covers_its_sweeps_and_then_only_what_is_left(own_ears, tmp_path):
    out = tmp_path / "out"
    found = earsweep.study(own_ears, dry_run=True, out=out, **STUDY)
    assert not out.exists() and (found.images, found.pairs) == (12, 66)
    *parts, total = found.seconds.values()
    assert [*found.seconds] == ["start", "hog", "test_resnet", "test_vit", "fusions", "report", "total"]
    assert min(parts) > 0 and total == pytest.approx(sum(parts))

    earsweep.study(own_ears, out=out, **STUDY)
    assert found.rows == sum(
        len(file.read_text().splitlines()) - 1 for file in out.glob("runs/*/results.csv")
    )
    left = earsweep.study(own_ears, dry_run=True, out=out, **STUDY)
    assert (left.rows, left.seconds["fusions"]) == (0, 0)
    assert earsweep.study(own_ears, dry_run=True, out=out, overwrite=True, **STUDY).rows == found.rows
    assert (out / "report.html").exists()


def test_a_tables_estimate_covers_its_trainings_and_then_only_what_is_left(ears, tmp_path, device):
    job = TABLE | {"tests": ears, "out": tmp_path / "out", "device": str(device), "batch": 48}
    found = earsweep.table(ears, dry_run=True, repeats=3, **job)
    assert not job["out"].exists() and (found.trainings, found.passes, found.batch) == (3, 6, 48)
    assert found.seconds["test_resnet"] > 0 and found.memory_total > found.memory_pixels > 0

    earsweep.table(ears, repeats=1, **job)
    written = sum(file.stat().st_size for file in job["out"].rglob("*.pt"))
    assert found.disk == pytest.approx(3 * written, rel=0.05)
    assert earsweep.table(ears, dry_run=True, repeats=3, **job).trainings == 2
    assert earsweep.table(ears, dry_run=True, repeats=1, **job).trainings == 0


def test_out_is_needed_only_to_run(own_ears, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = "--archs", "test_resnet", "--rows", "resize", "--random-weights", "--orient", "none", "--size", 32
    shown = call("table", own_ears, *flags, "--include-training", "--dry-run", "--tests", own_ears).stdout
    assert "Trainings" in shown and "Layers" not in shown and [*tmp_path.iterdir()] == [own_ears]
    for command, job in ((earsweep.study, STUDY), (earsweep.table, TABLE | {"tests": own_ears})):
        with pytest.raises(EarsweepError, match="--out is missing"):
            command(own_ears, **job)
