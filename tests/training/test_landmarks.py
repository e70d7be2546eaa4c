import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import earsweep
from earsweep import EarsweepError
from earsweep.alignment.landmark_model import load_landmark_model
from earsweep.alignment.landmark_net import LandmarkNet
from earsweep.settings.shared import MapSettings
from earsweep.training import landmarks
from tests.support import call, coordinates, read_csv, save

JOB = {"task": "landmarks", "random_weights": True, "batch": 8, "device": "cpu"}
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _short_epochs(monkeypatch):
    monkeypatch.setattr(landmarks, "EPOCH_IMAGES", 1)


@pytest.fixture
def triangles(tmp_path):
    """A flat folder of images with no subjects, each with a dot at three points of a `.pts` file."""
    random, folder = np.random.default_rng(0), tmp_path / "triangles"
    folder.mkdir()
    for number in range(40):
        points = np.array([[32, 20], [32, 48], [32, 76]]) + random.integers(-9, 10, (3, 2)) * (2, 1)
        image = Image.new("RGB", (64, 96), "grey")
        for point, colour in zip(points.tolist(), ("white", "black", "white"), strict=True):
            ImageDraw.Draw(image).circle(point, 5, colour)
        image.save(folder / f"image-{chr(97 + number // 8)}{chr(97 + number % 8)}.png")
        lines = ["version: 1", "n_points: 3", "{", *(f"{x + 1} {y + 1}" for x, y in points), "}"]
        (folder / f"image-{chr(97 + number // 8)}{chr(97 + number % 8)}.pts").write_text("\n".join(lines))
    return folder


@pytest.mark.quick
def test_augmented_points_stay_on_their_pixels():
    torch.manual_seed(0)
    points = torch.tensor([[0.3, 0.4], [0.6, 0.65]]).expand(16, 2, 2)
    pixels, moved = landmarks.moved(torch.tensor(coordinates()).expand(16, -1, -1, -1), points, 96)
    found = torch.nn.functional.grid_sample(
        pixels.permute(0, 3, 1, 2), moved[:, None] * 2 - 1, align_corners=False
    )
    np.testing.assert_allclose(found[:, :2, 0].mT / 2, points * 112 - 0.5, atol=0.05)
    assert len((moved[:, 0, 0] < moved[:, 1, 0]).unique()) == 2  # some are mirrored


def test_a_network_learns_points_and_serves_as_landmarks(triangles, tmp_path):
    trained = earsweep.train(
        triangles, landmarks=triangles, epochs=25, validation=0.2, out=tmp_path / "net", **JOB
    )
    assert (trained.points, trained.images, trained.held_out) == (3, 32, 8)
    assert trained.error < 0.07  # the mean shape is off by 0.17
    out = tmp_path / "canvases"
    assert "40 canvases" in call("warp", triangles, "--landmarks", trained.model, "--out", out).stdout


def test_a_resumed_training_ends_with_the_same_weights(triangles, tmp_path, monkeypatch):
    def train(name):
        return earsweep.train(triangles, landmarks=triangles, epochs=2, out=tmp_path / name, **JOB).model

    whole, epoch, numbers = train("whole"), landmarks.LandmarkTrainer.epoch, []

    def interrupted(self, number, advance):
        numbers.append(number)
        if len(numbers) == 2:
            raise KeyboardInterrupt
        return epoch(self, number, advance)

    monkeypatch.setattr(landmarks.LandmarkTrainer, "epoch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train("resumed")
    first, second = (LandmarkNet.load(file).state_dict() for file in (whole, train("resumed")))
    assert numbers == [0, 1, 1] and all(torch.equal(first[name], second[name]) for name in first)


def test_people_are_held_out_whole_and_odd_files_are_skipped(triangles, tmp_path):
    for file in triangles.iterdir():
        (folder := tmp_path / "people" / file.stem[-2]).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder)
    (tmp_path / "people/a/image-aa.pts").write_text("10 10\n40 20\n50 70\n20 80")
    data = tmp_path / "people"
    trained = earsweep.train(data, landmarks=data, epochs=1, validation=0.05, out=tmp_path / "net", **JOB)
    assert trained.held_out in (7, 8) and trained.images + trained.held_out == 39
    assert read_csv(trained.out / "skipped.csv")[0]["reason"] == "has 4 landmarks, and most images have 3"


@pytest.mark.quick
def test_flags_of_the_other_task_and_missing_points_are_refused(triangles, tmp_path):
    with pytest.raises(EarsweepError, match="--fit has no use with --task landmarks"):
        earsweep.train(triangles, landmarks=triangles, fit=True, out=tmp_path / "net", **JOB)
    with pytest.raises(EarsweepError, match="needs the points"):
        earsweep.train(triangles, out=tmp_path / "net", **JOB)


@pytest.mark.quick
def test_a_file_of_other_weights_or_of_a_later_version_is_refused(tmp_path):
    torch.save({"weight": torch.ones(1)}, tmp_path / "other.pt")
    LandmarkNet(3, pretrained=False).save(tmp_path / "later.pt", format_version=2)
    for name, message in (("other.pt", "no landmark network"), ("later.pt", "Upgrade earsweep")):
        with pytest.raises(EarsweepError, match=message):
            load_landmark_model(MapSettings(landmarks=tmp_path / name), CPU)


class CentreOfColours(torch.nn.Module):
    """Gives the centre of each colour as a flat output. Only values above zero count, as in -1..1."""

    def forward(self, images):
        weights = images.clamp(min=0) / images.clamp(min=0).sum((2, 3), keepdim=True)
        steps = (torch.arange(images.shape[3]) + 0.5) / images.shape[3]
        return torch.stack([weights.sum(2) @ steps, weights.sum(3) @ steps], 2).flatten(1)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("padding", [None, 1, 1.3])
def test_a_published_model_gets_its_range_and_padding(tmp_path, padding):
    torch.jit.script(CentreOfColours()).save(tmp_path / "model.pt")
    image, points = Image.new("RGB", (60, 120), (100, 100, 100)), [(15, 20), (45, 50), (25, 100)]
    for point, colour in zip(points, ("red", "lime", "blue"), strict=True):
        ImageDraw.Draw(image).circle(point, 5, colour)
    given = {"landmarks": tmp_path / "model.pt", "landmark_range": "-1,1", "landmark_padding": padding}
    model = load_landmark_model(MapSettings.parse(given), CPU)
    found = model(torch.tensor(np.asarray(image.resize((256, 256))))[None], [image.size])
    np.testing.assert_allclose(found[0] * image.size - 0.5, points, atol=0.3)
    plain = load_landmark_model(MapSettings(landmarks=tmp_path / "model.pt"), CPU)
    assert plain.fingerprint != model.fingerprint
    save(tmp_path / "images/a.png", np.asarray(image))
    assert not earsweep.warp(tmp_path / "images", out=tmp_path / "out", **given).fallbacks
    with pytest.raises(EarsweepError, match="--landmark-range describes the input"):
        load_landmark_model(MapSettings.parse(given | {"landmarks": tmp_path}), CPU)
