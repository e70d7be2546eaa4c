"""`fit` on images that have no subjects."""

import shutil

import numpy as np
import pytest
import torch

import earsweep
from earsweep import EarsweepError
from earsweep.cli.show import show
from earsweep.data.synthetic import write_ears
from earsweep.encoder import projection
from earsweep.encoder.unlabelled import view_whitening
from earsweep.encoder.views import CHANGES, RandomView
from tests.support import SMALL_FIT

PILLOW = {"decoder": "pillow"}


def name(number):
    return "ear" + "".join(chr(ord("a") + int(digit)) for digit in f"{number:03}")


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    home = tmp_path_factory.mktemp("unlabelled")
    (home / "flat").mkdir()
    for number, file in enumerate(sorted(write_ears(home / "ears", 20, 4).glob("*/*"))):
        shutil.copy(file, home / "flat" / f"{name(number)}{file.suffix}")
    return home / "flat"


@pytest.fixture(scope="module")
def fitted(flat):
    return earsweep.fit(flat, out=flat.parent / "encoder", device="cpu", **SMALL_FIT, **PILLOW)


def scores(data, encoder, out):
    earsweep.embed(data, encoder=encoder, dtype="fp32", device="cpu", out=out)
    templates = np.load(out)["templates"]
    return templates @ templates.T


def test_the_result_the_card_and_the_terminal_say_that_there_were_no_labels(fitted, capsys):
    assert (fitted.images, fitted.subjects, fitted.held_out, fitted.thresholds) == (80, 0, None, {})
    assert "80 images, without labels" in (fitted.out / "card.md").read_text()
    show(fitted)
    assert "80 images without labels" in capsys.readouterr().out


def test_its_templates_are_centred_and_tell_people_apart(flat, fitted, tmp_path):
    assert abs(scores(flat, fitted.out, tmp_path / "flat.npz").mean()) < 0.01
    others = [f"subject={number:03d}" for number in range(21, 33)]
    ears = write_ears(tmp_path / "ears", 32, 5)
    file = earsweep.embed(ears, where=others, encoder=fitted.out, out=tmp_path / "t.npz").out
    assert earsweep.evaluate(file).auc > 0.7


@pytest.mark.parametrize("seed", [0, 1])
def test_the_seed_decides_the_encoder(flat, fitted, tmp_path, seed):
    again = earsweep.fit(flat, out=tmp_path / "e", seed=seed, device="cpu", **SMALL_FIT, **PILLOW)
    assert (again.encoder == fitted.encoder) == (seed == 0)


def test_only_a_bounded_sample_is_read(flat, tmp_path, monkeypatch):
    monkeypatch.setattr(projection, "SAMPLE", 20)
    result = earsweep.fit(flat, out=tmp_path / "e", values=8, **SMALL_FIT)
    assert (result.images, result.values) == (20, 8)


def test_a_bad_file_is_listed_once_and_two_images_are_enough(flat, tmp_path):
    (tmp_path / "few").mkdir()
    for file in sorted(flat.iterdir())[:2]:
        shutil.copy(file, tmp_path / "few")
    (tmp_path / "few/broken.jpg").write_text("no image")
    result = earsweep.fit(tmp_path / "few", out=tmp_path / "e", **SMALL_FIT)
    assert result.images == 2 and [path for path, _ in result.skipped] == ["broken.jpg"]
    assert np.isfinite(scores(flat, result.out, tmp_path / "t.npz")).all()


def test_copies_of_one_image_are_refused(flat, tmp_path):
    (tmp_path / "copies").mkdir()
    file = min(flat.iterdir())
    for number in range(3):
        shutil.copy(file, tmp_path / "copies" / f"{name(number)}{file.suffix}")
    with pytest.raises(EarsweepError, match="nothing to learn"):
        earsweep.fit(tmp_path / "copies", out=tmp_path / "e", **SMALL_FIT)


def test_a_sweeps_row_is_copied_without_labels(flat, tmp_path):
    job = {**SMALL_FIT, "layers": "layer2", "norms": "channel", "centre": True}
    run = earsweep.sweep(flat.parent / "ears", out=tmp_path / "run", **job).out
    result = earsweep.fit(flat, from_=run, out=tmp_path / "e")
    assert (result.subjects, result.held_out, result.thresholds) == (0, None, {})


@pytest.mark.gpu
def test_a_gpu_learns_what_a_cpu_does(flat, fitted, tmp_path):
    result = earsweep.fit(flat, out=tmp_path / "e", device="cuda", **SMALL_FIT, **PILLOW)
    expected = scores(flat, fitted.out, tmp_path / "cpu.npz")
    np.testing.assert_allclose(scores(flat, result.out, tmp_path / "gpu.npz"), expected, atol=2e-3)


@pytest.mark.quick
@pytest.mark.parametrize("change", CHANGES)
def test_views_do_not_depend_on_the_batches(change):
    pixels = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (7, 48, 32, 3), np.uint8))
    whole, small = RandomView(change, 0)([pixels, pixels[:, ::2, ::2]])
    view = RandomView(change, 0)
    parts = torch.cat([view([batch])[0] for batch in pixels.split(3)])
    assert (whole.dtype, whole.shape, small.shape) == (torch.uint8, pixels.shape, (7, 24, 16, 3))
    assert (whole.int() - parts).abs().max() <= 1 and (whole != pixels).flatten(1).any(1).all()


@pytest.mark.quick
def test_what_the_views_change_is_discounted():
    mapping = view_whitening(torch.ones(3), torch.diag(torch.tensor([9.0, 1, 1])).double())
    assert mapping[0, 0] < 0.7 * mapping[1, 1]
    assert view_whitening(torch.ones(3), torch.zeros(3, 3).double()).isfinite().all()
