import json
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest

import earsweep
from earsweep import EarsweepError
from earsweep.gallery import calibration
from tests.gallery.sites import people, save, unit
from tests.support import call


def all_pairs(templates):
    values = templates.reshape(-1, templates.shape[2])
    subjects = np.arange(len(values)) // templates.shape[1]
    a, b = np.triu_indices(len(values), 1)
    scores, same = (values @ values.T)[a, b], subjects[a] == subjects[b]
    return scores[same], scores[~same]


def test_each_fmr_has_the_lowest_threshold_that_keeps_to_it(tune, device):
    tune(MATCH_GALLERY=70, MATCH_PROBES=50, MATCH_HELD=120)
    site = people(0, 60, 4)
    genuine, impostor = all_pairs(site)
    result = earsweep.calibrate(save("site.npz", site), fmr=0.03, out="c.json", device=str(device))
    stored = json.loads(Path("c.json").read_text())
    assert (stored["encoder"], stored["format_version"], result.people) == ("e", 1, 60)
    assert [row["rate"] for row in stored["fmr"]][-1] == 5e-4  # 28,320 pairs give 14 false matches there
    assert vars(result.fmr["0.03"]) in stored["fmr"]
    for row in stored["fmr"]:
        assert (impostor >= row["threshold"]).sum() == int(row["rate"] * len(impostor) + 1e-6)
        assert row["fnmr"] == pytest.approx((genuine < row["threshold"]).mean())
        assert row["low"] < row["threshold"] < row["high"]


def test_a_set_beyond_the_sample_still_keeps_to_each_fmr(monkeypatch):
    monkeypatch.setattr(calibration, "GRID_IMAGES", 100)
    site = people(0, 200, 4)
    earsweep.calibrate(save("site.npz", site), out="c.json")
    impostor = all_pairs(site)[1]
    rows = json.loads(Path("c.json").read_text())["fmr"]
    shares = [(impostor >= row["threshold"]).mean() / row["rate"] for row in rows]
    assert rows[-1]["rate"] == 5e-5 and min(shares) > 0.6 and max(shares) <= 1


def test_the_chances_are_the_mean_over_every_gallery():
    for size in (1, 3, 7):
        galleries = list(combinations(range(7), size))
        expected = [np.mean([min(gallery) < accepting for gallery in galleries]) for accepting in range(8)]
        np.testing.assert_allclose(calibration.acceptance_chances(7, size), expected, atol=1e-12)


def mean_fpir(sites, subjects, images, pooled, fpir):
    """The share of new strangers that new galleries accept, as the mean over each site's threshold."""
    earsweep.enrol(save("new.npz", people(1, subjects, images)), gallery="g.npz", pool=pooled)
    probe = save("p.npz", people(2, 1, 1))
    galleries = people(3, 200 * subjects, images)
    entries = unit(galleries.sum(1)) if pooled else galleries
    best = (entries.reshape(-1, 24) @ people(4, 1500, 1)[:, 0].T).reshape(200, -1, 1500).max(1)
    shares = []
    for site in sites:
        earsweep.calibrate(save("site.npz", site), out="c.json", overwrite=True)
        (found,) = earsweep.match("g.npz", probe, calibration="c.json", fpir=fpir)
        shares.append((best >= found.threshold).mean())
    return np.mean(shares)


@pytest.mark.parametrize(("subjects", "images", "pooled"), [(5, 1, False), (50, 3, False), (50, 4, True)])
def test_the_share_of_strangers_is_the_fpir_on_other_people(subjects, images, pooled):
    sites = (people(seed, 400, 4) for seed in range(10, 16))  # one site alone is off by a fifth
    assert mean_fpir(sites, subjects, images, pooled, 0.07) == pytest.approx(0.07, rel=0.2)


def test_small_sites_keep_to_the_fpir_on_average():
    sites = (people(seed, 50, 2) for seed in range(10, 110))
    assert 0.075 < mean_fpir(sites, 11, 2, False, 0.1) <= 0.1  # the observed rates alone would give 0.112


def test_a_gallery_beyond_the_calibration_errs_on_the_strict_side(caplog):
    earsweep.calibrate(save("site.npz", people(0, 200, 5)), out="c.json")
    files = save("g.npz", people(1, 600, 1)), save("p.npz", people(2, 2000, 1))
    found = earsweep.match(*files, calibration="c.json", fpir=0.2)
    assert 0.05 < np.mean([each.matched for each in found]) < 0.2 and "extrapolated" in caplog.text
    with pytest.raises(EarsweepError, match=r"200 people are too few for --fpir 0\.01 in a gallery of 600"):
        earsweep.match(*files, calibration="c.json", fpir=0.01)


def test_the_intervals_cover_the_true_threshold():
    truth = np.quantile(all_pairs(people(999, 3000, 1))[1], 0.99)
    found = [
        earsweep.calibrate(save("s.npz", people(seed, 80, 2)), out="c.json", overwrite=True).fmr["0.01"]
        for seed in range(40)
    ]
    assert sum(row.low <= truth <= row.high for row in found) >= 34
    widths = np.mean([row.high - row.low for row in found])
    assert widths < 6 * np.std([row.threshold for row in found])  # 3.9 would be exact


def test_too_few_people_are_announced():
    printed = call("calibrate", save("site.npz", people(0, 20, 3)), "--out", "c.json")
    assert "too few for an FMR of 0.001 or 0.0001" in printed.stderr and "too few people" in printed.stdout
    assert (
        "too few for --fpir 0.01"
        in call("match", "site.npz", "site.npz", "--calibration", "c.json", code=2).stderr
    )
    with pytest.raises(EarsweepError, match="3 people are too few"):
        earsweep.calibrate(save("few.npz", people(0, 3, 9)), out="few.json")


def test_a_wrong_calibration_is_refused():
    site = save("site.npz", people(0, 60, 3))
    earsweep.calibrate(site, out="c.json")
    good = Path("c.json").read_text()
    for text, cause in (
        (good.replace('"encoder": "e"', '"encoder": "x"'), "one encoder"),
        (good.replace('"format_version": 1', '"format_version": 2'), "Upgrade"),
        (good.replace('"rate": 0.5', '"rate": "half"'), "is no calibration"),
        (good[:500], "is no calibration"),
        ("[]", "is no calibration"),
    ):
        Path("c.json").write_text(text)
        with pytest.raises(EarsweepError, match=cause):
            earsweep.match(site, site, calibration="c.json")
    with pytest.raises(EarsweepError, match="--fpir needs --calibration"):
        earsweep.match(site, site, fpir=0.1)


def test_there_is_no_decision_unless_a_threshold_is_asked_for():
    gallery = save("g.npz", people(0, 5, 2), thresholds={"1e-3": 0.9})
    assert {(each.matched, each.decision) for each in earsweep.match(gallery, gallery)} == {(None, None)}
    assert earsweep.match(gallery, gallery, fmr=1e-3)[0].threshold == 0.9


def test_a_calibration_alone_means_an_fpir_of_one_percent():
    earsweep.calibrate(save("site.npz", people(0, 200, 3)), out="c.json")
    files = save("g.npz", people(1, 20, 2)), save("p.npz", people(2, 1, 1))
    default, asked = (earsweep.match(*files, calibration="c.json", fpir=fpir)[0] for fpir in (None, 0.01))
    assert default.threshold == asked.threshold


@pytest.mark.parametrize(
    "settings",
    [{"fmr": 1e-3}, {"calibration": "c.json", "fmr": 1e-3}, {"calibration": "c.json", "fpir": 0.1}],
)
def test_a_threshold_that_does_not_fit_the_gallery_is_refused(settings):
    own = people(0, 100, 3)
    about = {"thresholds": {"1e-3": float(np.quantile(all_pairs(own)[1], 0.999))}}
    earsweep.calibrate(save("site.npz", own), out="c.json")
    probe = save("p.npz", own[:1])
    assert earsweep.match(save("home.npz", people(1, 60, 3), **about), probe, **settings)[0].threshold
    for away in (unit(own + 0.3), unit(own[:4] + 1)):
        with pytest.raises(EarsweepError, match="does not fit this gallery"):
            earsweep.match(save("away.npz", away, **about), probe, **settings)


def test_a_shift_that_a_small_gallery_hides_in_its_best_scores_shows_in_its_median():
    earsweep.calibrate(save("site.npz", people(0, 200, 3)), out="c.json")
    gallery = save("g.npz", unit(people(1, 8, 1) + 0.2))
    with pytest.raises(EarsweepError, match="half of its own impostor pairs"):
        earsweep.match(gallery, gallery, calibration="c.json")


def test_a_gallery_that_pools_more_images_than_the_site_had_keeps_to_the_fpir():
    def noisy(seed, count, images):
        random = np.random.default_rng(seed)
        return unit(3 + random.normal(size=(count, 1, 256)) + random.normal(size=(count, images, 256)))

    earsweep.calibrate(save("site.npz", noisy(0, 400, 2)), out="c.json")
    earsweep.enrol(save("new.npz", noisy(1, 2, 16)), gallery="g.npz", pool=True)
    (found,) = earsweep.match("g.npz", save("p.npz", noisy(2, 1, 1)), calibration="c.json", fpir=0.05)
    scores = unit(noisy(3, 400, 16).sum(1)) @ noisy(4, 1000, 1)[:, 0].T
    assert 0.002 < (scores.reshape(200, 2, -1).max(1) >= found.threshold).mean() < 0.05
