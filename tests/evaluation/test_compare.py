import shutil

import numpy as np
import pytest

import earsweep
from earsweep import EarsweepError
from earsweep.evaluation.comparison import holm
from earsweep.evaluation.fold_bootstrap import FoldBootstrap
from earsweep.evaluation.nested import fold_leaders, fold_masks
from tests.support import ROOT, plain_metrics, read_csv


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


def test_runs_rows_and_fusions_keep_their_own_figures(ears, job, tmp_path):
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


def test_a_chosen_system_is_tested_by_its_nested_eer(ears, job, tmp_path):
    run = earsweep.sweep(ears, **job)
    hog = earsweep.sweep(ears, model="hog", size=32, orient="none", out=tmp_path / "hog")
    fused = earsweep.fuse(run.out, with_=hog.out, out=tmp_path / "fused")
    systems = f"run={run.out}", f"layer={run.out}:conv", fused.out, hog.out, f"row={run.out}:conv:channel"
    result = earsweep.compare(systems, out=tmp_path / "c")
    layer = earsweep.sweep(ears, **job | {"layers": "conv", "out": tmp_path / "layer"})
    assert [each.eer_nested for each in result.systems] == [
        run.eer_nested,
        layer.eer_nested,
        fused.eer_nested,
        None,
        None,
    ]
    found = {(each.a, each.b): each.difference for each in result.differences}
    for name, nested in (("run", run.eer_nested), ("layer", layer.eer_nested), ("fused", fused.eer_nested)):
        assert found[name, "hog"] == pytest.approx(nested - hog.eer_nested)
    assert found["hog", "row"] == result.systems[3].eer - result.systems[4].eer

    shutil.rmtree(hog.out)
    with pytest.raises(EarsweepError, match="hog is gone"):
        earsweep.compare(run.out, fused.out, out=tmp_path / "d")


def test_a_choice_is_not_tested_without_folds_or_in_those_of_other_people(ears, job, tmp_path):
    few = earsweep.sweep(ears, where=["subject=001", "subject=002", "subject=003"], **job).out
    (difference,) = earsweep.compare(few, f"{few}:conv:channel", out=tmp_path / "c").differences
    assert difference.p is None

    files = [(file.relative_to(ears), file.parent.name) for file in sorted(ears.glob("*/*"))]
    for name, step in (("alone", 1), ("joined", 2)):
        lines = (f"{ears / file},{subject},{int(subject) // step}\n" for file, subject in files)
        (data := tmp_path / f"{name}.csv").write_text("path,subject,person\n" + "".join(lines))
        earsweep.sweep(data, **job | {"out": tmp_path / name})
    with pytest.raises(EarsweepError, match="`person` columns differ"):
        earsweep.compare(tmp_path / "joined", tmp_path / "alone", out=tmp_path / "d")


def test_the_report_opens_with_the_winner_and_names_no_local_folder(population, tmp_path):
    (tmp_path / "a").mkdir()
    short = variant(population, "short.npz", 16).rename(tmp_path / "a" / population.file.name)
    systems = short, f"ours={population.file}", variant(population, "copy.npz").replace(tmp_path / "a/b.npz")
    result = earsweep.compare(*systems, population.file, labels=population.labels, out=tmp_path / "out")
    assert [each.system for each in result.systems] == ["a/templates.npz", "ours", "b.npz", "templates.npz"]
    assert (
        f"ours leads, with an EER of {result.systems[1].eer:.2%}. It is better than templates.npz (1), "
        "beyond what chance explains. On these people it cannot be told from b.npz, templates.npz."
    ) in (result.out / "report.html").read_text().partition("<h2>")[0]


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
    monkeypatch.syspath_prepend(ROOT / "bench/accuracy")
    from comparison import p_value

    assert sum(p_value(seed, 20, 4, 0.5) < 0.05 for seed in range(40)) <= 5
    assert sum(p_value(seed, 20, 4, 0.5, advantage=0.6) < 0.05 for seed in range(10)) >= 8


def test_the_luckiest_of_many_equal_rows_is_seldom_called_better_and_a_better_row_mostly(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench/accuracy")
    from nested_comparison import p_values

    def rejected(seeds, people, advantage):
        found = [p_values(seed, people, 5, 50, 0.0, advantage) for seed in range(seeds)]
        return {name: sum(each[name] < 0.05 for each in found) for name in found[0]}

    equal = rejected(20, 8, 0.0)
    assert equal.pop("as if named beforehand") >= 3 and max(equal.values()) <= 2
    assert min(rejected(4, 20, 0.9).values()) >= 3


def test_the_resamples_allow_for_what_the_choice_adds_to_the_spread():
    """With independent scores and many people, the bootstrap alone has no margin that would hide it."""
    people = np.c_[np.arange(800) // 2, np.arange(800) // 2]
    genuine, folds, random = np.arange(800) % 2 == 0, people % 5, np.random.default_rng(0)
    resampler = FoldBootstrap(fold_masks(folds, genuine), people, genuine, 100)
    found = []
    for _ in range(60):
        leaders = fold_leaders(enumerate(random.normal(size=(20, 800)) + genuine), folds, genuine)
        found.append(resampler(own[0].scores for own in leaders.values()))
    assert 0.8 < np.std([each.eer for each in found]) / np.mean([each.deltas.std() for each in found]) < 1.1
