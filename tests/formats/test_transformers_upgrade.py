"""What was stored under the oldest transformers that we allow must open under the one that is installed."""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import earsweep

pytest.importorskip("transformers")

ARCHIVES = sorted((Path(__file__).parent / "transformers").glob("*.tar.xz"))


@pytest.fixture(autouse=True, params=ARCHIVES, ids=lambda path: path.name)
def _unpacked(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def embedded(encoder):
    return np.load(earsweep.embed("ears", encoder=encoder, dtype="fp32", out="new.npz").out)


def test_an_encoder_gives_its_templates_under_its_fingerprint():
    old, new = np.load("templates.npz"), embedded("encoder")
    np.testing.assert_allclose(new["templates"], old["templates"], atol=1e-4)
    assert new["encoder"] == old["encoder"]


def test_a_checkpoint_gives_its_embeddings_under_its_fingerprint():
    earsweep.sweep("ears", model="training/model.pt", layers="embedding", out="new")
    old, new = (json.loads(Path(run, "run.json").read_text())["identity"] for run in ("run", "new"))
    assert new["weights_fingerprint"] == old["weights_fingerprint"]
    found = embedded(earsweep.fit("ears", from_="new", out="copied").out)
    np.testing.assert_allclose(found["templates"], np.load("embeddings.npz")["templates"], atol=1e-4)
