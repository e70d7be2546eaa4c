import json

import numpy as np
import pytest

import earsweep
from earsweep import EarsweepError
from tests.gallery.sites import people, save
from tests.support import call, read_csv

pytestmark = pytest.mark.quick


def tied_templates(random, centres, subjects):
    """Sixteen values of +-1/4, so that every score is exact in fp32, and one of 17."""
    return centres[subjects] * random.choice([0.25, -0.25], (len(subjects), 16), p=[0.85, 0.15])


def plain_identification(gallery, enrolled, probes, subjects):
    names = np.unique(enrolled)
    best = np.stack([(probes @ gallery[enrolled == name].T).max(1) for name in names], 1)
    mated = np.isin(subjects, names)
    own = best[mated, np.searchsorted(names, subjects[mated])]
    ranks = (best[mated] >= own[:, None]).sum(1)
    strangers = best[~mated].max(1)
    found = {"cmc": [(ranks <= k).mean() for k in range(1, min(100, len(names)) + 1)]}
    found |= {"rank1": (ranks == 1).mean(), "rank5": (ranks <= 5).mean()}
    for power in (1, 2):
        threshold = min(t for t in [*np.unique(best), np.inf] if (strangers >= t).mean() <= 10.0**-power)
        fnir = ((ranks > 1) | (own < threshold)).mean()
        found[f"fnir_at_fpir_1e_{power}"] = fnir if len(strangers) >= 10 ** (power + 1) else None
    return found | {"mated": mated.sum(), "non_mated": len(strangers)}


@pytest.mark.parametrize("seed", range(6))
def test_the_metrics_are_those_of_a_plain_script_with_ties(seed, tune, device):
    random = np.random.default_rng(seed)
    tune(MATCH_GALLERY=int(random.integers(5, 200)), MATCH_PROBES=300, MATCH_HELD=700)
    count = [3, 20, 150][seed % 3]
    centres = random.choice([-1, 1], (3 * count, 16))
    enrolled = random.permutation(np.arange(count).repeat(random.integers(1, 2 + seed, count)))
    subjects = random.integers(0, 3 * count, 2000 if seed % 2 else 300)
    gallery, probes = (tied_templates(random, centres, each) for each in (enrolled, subjects))
    np.savez("g.npz", templates=gallery, subjects=enrolled)
    np.savez("p.npz", templates=probes, subjects=subjects)
    found = earsweep.evaluate(gallery="g.npz", probes="p.npz", device=str(device))
    for name, value in plain_identification(gallery, enrolled, probes, subjects).items():
        assert getattr(found, name) == pytest.approx(value, abs=1e-6), name


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int8])
def test_match_gives_the_best_entries_of_a_wide_tile(dtype, tune, device):
    tune(MATCH_GALLERY=1400, MATCH_PROBES=16)
    gallery = save("g.npz", people(0, 1000, 3), dtype=dtype)
    probes = save("p.npz", people(1, 40, 1), dtype=dtype)
    entries, asked = (np.load(file)["templates"].astype(float) for file in (gallery, probes))
    scores = asked @ entries.T / (127**2 if dtype == np.int8 else 1)
    rows = {path: row for row, path in enumerate(np.load(gallery)["paths"])}
    for line, found in zip(scores, earsweep.match(gallery, probes, device=str(device)), strict=True):
        assert [each.score for each in found.candidates] == pytest.approx(np.sort(line)[:-6:-1], abs=1e-5)
        assert all(line[rows[each.path]] == pytest.approx(each.score, abs=1e-5) for each in found.candidates)


@pytest.mark.plots
def test_the_report_has_both_curves_and_counts_probes_that_are_enrolled(tmp_path, caplog):
    everyone = people(0, 60, 4)
    files = ("--gallery", save("g.npz", everyone[:20, :2]), "--probes", save("p.npz", everyone[:, 1:]))
    found = json.loads(call("evaluate", *files, "--out", "out", "--json").stdout)
    assert (found["mated"], found["non_mated"], found["fnir_at_fpir_1e_2"]) == (40, 120, None)
    page = (tmp_path / "out/report.html").read_text()
    assert "20 probe(s) are in the gallery themselves" in page and "FPIR (%)" in page and "CMC" in page
    point = next(line for line in read_csv("out/tables/fnir.csv") if float(line["fpir"]) <= 0.1)
    assert float(point["fnir"]) == pytest.approx(found["fnir_at_fpir_1e_1"])
    assert "too few probes" in call("evaluate", *files).stdout


def test_only_strangers_and_wrong_flags_are_explained(caplog):
    gallery, probes = save("g.npz", people(0, 5, 1)), save("p.npz", people(1, 5, 1), "other")
    found = earsweep.evaluate(gallery=gallery, probes=probes, out="out")
    assert (found.rank1, found.cmc, found.non_mated) == (None, [], 5) and "No probe's subject" in caplog.text
    for settings, cause in (
        ({}, "both --gallery and --probes"),
        ({"probes": probes, "distance": True}, "--distance has no use"),
        ({"probes": save("x.npz", people(1, 5, 1), encoder="x")}, "one encoder"),
    ):
        with pytest.raises(EarsweepError, match=cause):
            earsweep.evaluate(gallery=gallery, **settings)
