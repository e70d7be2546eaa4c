import numpy as np
import pytest

import earsweep
from earsweep import EarsweepError
from earsweep.evaluation.comparison import holm
from tests.support import ROOT, plain_metrics, read_csv

pytestmark = pytest.mark.quick


def variant(population, name, values=256, rows=slice(None), **changes):
    content = {"templates": population.templates[:, :values], "paths": population.columns["path"]} | changes
    np.savez(file := population.file.with_name(name), **{key: cells[rows] for key, cells in content.items()})
    return file


def test_holm_steps_down_and_never_reorders():
    assert holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])


@pytest.mark.parametrize("masks", [{}, {"same": "side"}, {"protocol": "first-second"}], ids=str)
def test_a_template_file_in_any_order_gets_the_pairs_of_a_run(population, sampled, tmp_path, masks):
    run = earsweep.sweep(population.file, labels=population.labels, out=tmp_path / "a=b", **masks)
    shuffled = variant(population, "shuffled.npz", rows=slice(None, None, -1))
    result = earsweep.compare(
        run.out, shuffled, f"short={variant(population, 's.npz', 16)}", out=tmp_path / "out"
    )
    assert [each.system for each in result.systems] == ["a=b", "shuffled.npz", "short"]
    assert result.systems[0].eer == result.systems[1].eer == run.rows[0].eer
    equal, better, _ = result.differences
    assert (equal.difference, equal.low, equal.high, equal.p, equal.p_holm) == (0, 0, 0, 1, 1)
    assert better.low < better.difference < better.high < 0 and better.p < better.p_holm < 0.05
    assert list(read_csv(result.out / "differences.csv")[0]) == [
        "a",
        "b",
        "difference",
        "low",
        "high",
        "p",
        "p_holm",
    ]


def test_template_files_alone_take_the_flags_pairs(population, tmp_path):
    files = population.file, variant(population, "short.npz", 64)
    first, _ = earsweep.compare(files, labels=population.labels, same="side", out=tmp_path / "out").systems
    kept = population.agree("side")
    assert (first.eer, first.auc) == pytest.approx(
        plain_metrics(population.agree("subject")[kept], population.scores[kept])
    )
    assert first.eer_low < first.eer < first.eer_high and first.values == 256


def test_runs_rows_and_fusions_keep_their_own_figures(ears, job, tmp_path, caplog):
    run = earsweep.sweep(ears, **job)
    fused = earsweep.fuse(run.out, out=tmp_path / "fused")
    best, row, fusion = earsweep.compare(
        run.out, f"{run.out}:conv:channel", fused.out, out=tmp_path / "c"
    ).systems
    assert (best.eer, best.eer_nested) == (min(each.eer for each in run.rows), run.eer_nested)
    (conv,) = (each for each in run.rows if (each.layer, each.norm) == ("conv", "channel"))
    assert (row.system, row.eer, row.learnables, row.eer_nested) == (
        "out:conv:channel",
        conv.eer,
        conv.learnables,
        None,
    )
    assert (fusion.eer, fusion.eer_nested) == (fused.eer_in_sample, fused.eer_nested)
    assert caplog.text.count("flatters it") == 2


def test_systems_on_other_images_or_pairs_are_refused_by_name(population, tmp_path):
    paths, subjects = population.columns["path"], population.columns["subject"]
    given = {"labels": population.labels}
    run = earsweep.sweep(population.file, out=tmp_path / "run", **given).out
    masked = earsweep.sweep(population.file, same="side", out=tmp_path / "masked", **given).out
    relabelled = variant(population, "other.npz", subjects=np.r_[["new"], subjects[1:]])
    for other, cause in {
        variant(population, "fewer.npz", rows=slice(1, None)): f"fewer.npz lacks 1 of .* such as {paths[0]}",
        relabelled: f"the subject of {paths[0]} is {subjects[0]} in one and new",
        masked: r"pairs differ \(all-pairs against all-pairs, same side\)",
        f"{run}:conv": "has no row `conv`",
        f"{relabelled}:conv": "has no rows",
        tmp_path / "absent": "no such file",
        population.labels: "is no system",
        run: "Two systems are named",
    }.items():
        with pytest.raises(EarsweepError, match=cause):
            earsweep.compare(run, other, out=tmp_path / "out")
    with pytest.raises(EarsweepError, match="brings its own pairs"):
        earsweep.compare(run, population.file, same="side", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_equal_systems_are_seldom_told_apart_and_a_better_one_mostly(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    from paired import p_value

    assert sum(p_value(seed, 20, 4, 0.5) < 0.05 for seed in range(40)) <= 5
    assert sum(p_value(seed, 20, 4, 0.5, advantage=0.6) < 0.05 for seed in range(10)) >= 8
