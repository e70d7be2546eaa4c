from collections import defaultdict

import numpy as np
import pytest

import earsweep
from earsweep import EarsweepError
from earsweep.sweeping.export import write_score_csv
from tests.support import call, read_csv

pytestmark = pytest.mark.quick


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("export"), np.random.default_rng(0)
    subjects = np.repeat(np.arange(10), 3)
    templates = random.normal(size=(10, 12))[subjects] + random.normal(size=(30, 12))
    np.savez(folder / "t.npz", templates=templates, subjects=subjects)
    return earsweep.sweep(folder / "t.npz", device="cpu", out=folder / "run")


def by_probe(file):
    """Each probe's impostor and genuine scores, grouped by the column that bob.bio.base's `cmc` uses."""
    probes = defaultdict(lambda: ([], []))
    for line in read_csv(file):
        genuine = line["probe_subject_id"] == line["bio_ref_subject_id"]
        probes[line["probe_template_id"]][genuine].append(float(line["score"]))
    return [tuple(map(np.array, scores)) for scores in probes.values()]


def test_both_directions_give_each_probe_the_whole_gallery(run, tmp_path):
    once = call("scores", run.out, "--out", tmp_path / "once.csv")
    assert "--both-directions" in once.stderr and len(read_csv(tmp_path / "once.csv")) == 435
    call("scores", run.out, "--both-directions", "--out", tmp_path / "both.csv")
    probes, (row,) = by_probe(tmp_path / "both.csv"), run.rows
    assert [(len(impostor), len(genuine)) for impostor, genuine in probes] == [(27, 2)] * 30
    assert 0 < row.rank1 < 1
    assert np.mean([genuine.max() > impostor.max() for impostor, genuine in probes]) == pytest.approx(
        row.rank1
    )
    assert earsweep.evaluate(tmp_path / "both.csv").eer == pytest.approx(row.eer)
    with pytest.raises(EarsweepError, match="--both-directions is for a CSV"):
        earsweep.scores(run.out, both_directions=True, out=tmp_path / "s.zarr")


def test_bob_measure_finds_our_rank_1(run, tmp_path):
    from bob import measure  # the Makefile installs it, since its pins keep it out of the extras

    probes = by_probe(earsweep.scores(run.out, both_directions=True, out=tmp_path / "s.csv"))
    assert measure.recognition_rate(probes) == pytest.approx(run.rows[0].rank1)
    assert measure.cmc(probes)[0] == pytest.approx(run.rows[0].rank1)


def test_any_subjects_name_survives_the_round_trip(tmp_path):
    names = [
        "a\nb",
        "a b",
        "a\r\nb",
        "a\rb",
        'a "b"',
        '"',
        "a,b",
        "a,\nb,c",
        "=1",
        "'=1",
        "-1+1",
        "#1",
        "NA",
        " ",
    ]
    names += ["a b (2)", "score"]
    subjects = np.repeat(names, 2)
    pairs = np.stack(np.triu_indices(len(subjects), 1), 1)
    genuine = subjects[pairs[:, 0]] == subjects[pairs[:, 1]]
    write_score_csv(
        tmp_path / "s.csv", {"subject": subjects, "path": subjects}, [(pairs, 1.0 * genuine)], True
    )
    found = earsweep.evaluate(tmp_path / "s.csv")
    assert (found.genuine, found.impostor, found.eer) == (2 * len(names), 2 * (~genuine).sum(), 0)
    assert len(by_probe(tmp_path / "s.csv")) == len(subjects)
    assert not any(
        cell.startswith(("=", "-")) for line in read_csv(tmp_path / "s.csv") for cell in line.values()
    )
