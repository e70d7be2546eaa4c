"""Every archive in `galleries/` must open, whole, in every later release."""

import tarfile
from pathlib import Path

import numpy as np
import pytest

import earsweep
from tests.support import read_csv

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parent.glob("galleries/*")), ids=lambda path: path.name
)
def test_a_system_makes_the_decisions_that_it_made(path, tmp_path, monkeypatch):
    with tarfile.open(path) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    new, old = (
        np.load(earsweep.embed("ears", encoder="training/encoder", out="new.npz").out),
        np.load("all.npz"),
    )
    for key in ("templates", "quality"):
        np.testing.assert_allclose(new[key], old[key], atol=0.01)
    found = earsweep.match("gallery.npz", "all.npz", calibration="site.json", fpir=0.3)
    decisions = {line["probe"]: line["decision"] for line in read_csv("matches.csv")}
    assert {each.probe: each.decision for each in found} == decisions and "unknown" in decisions.values()
    result = earsweep.enrol("new.npz", gallery="gallery.npz")
    assert (result.added, result.entries) == (30, 12)
    assert earsweep.fit("ears", model="training/model.pt", out="again").held_out["genuine"] == 6
