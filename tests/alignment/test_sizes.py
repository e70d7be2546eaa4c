"""Inputs that are not square, from the pixels to the report."""

import numpy as np
import pytest
import torch
from PIL import Image

import earsweep
from earsweep import EarsweepError
from earsweep.core.progress import Progress
from earsweep.data.reading import read_data
from earsweep.pipeline.preprocess import Preprocessor
from earsweep.settings.shared import ImageSettings
from tests.support import TinyNet, coordinates, metrics, oval, plain_metrics, plain_scores, save

pytestmark = pytest.mark.quick


def aligned(data, size, device, **given):
    settings = ImageSettings.parse({"data": data, **given})
    return Preprocessor(settings, read_data(settings), device, None).pixels(size, Progress())


@pytest.mark.parametrize("size", [(96, 56), (56, 96)])
@pytest.mark.parametrize(
    "flags",
    [{"align": "eye"}, {"align": "mask"}, {"align": "mask", "map": "landmark"}, {"align": "fan"}],
    ids=lambda flags: " ".join(flags.values()),
)
def test_every_alignment_gives_its_square_picture_stretched(tmp_path, device, flags, size):
    save(tmp_path / "a.png", coordinates(100, 120))
    save(tmp_path / "mask.png", oval(100, 120))
    (tmp_path / "a.txt").write_text("20 10\n80 30\n70 110\n30 90\n")
    (manifest := tmp_path / "m.csv").write_text(
        "path,subject,side,mask,landmarks,x,y,radius\na.png,1,R,mask.png,a.txt,45,60,9\n"
    )
    square, found = (aligned(manifest, each, device, orient="labels", **flags) for each in (112, size))
    expected = Image.fromarray(square.values[0].cpu().numpy()).resize(size[::-1], Image.BILINEAR)
    assert found.values.shape == (1, *size, 3) and not found.fallbacks
    gaps = np.abs(found.values[0].cpu().numpy().astype(int) - expected).max(2)
    assert (gaps > 2).mean() < (0.06 if flags["align"] == "mask" else 0.001)  # a mask's edge stays sharp


def test_a_tall_sweep_equals_the_plain_computation_and_its_store_and_resumes(own_ears, job, tmp_path, device):
    job |= {"size": "32x20", "layers": "conv", "device": device}
    files = sorted(own_ears.glob("*/*"))
    pixels = np.stack([Image.open(file).resize((20, 32), Image.BILINEAR) for file in files]) / 255
    images = torch.tensor((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float()
    scores = plain_scores(TinyNet().plain_layers(images.permute(0, 3, 1, 2))["conv"], "channel")
    a, b = np.triu_indices(len(files), 1)
    expected = [plain_metrics(a // 3 == b // 3, scores[a, b])]
    np.testing.assert_allclose(metrics(earsweep.sweep(own_ears, norms="channel", **job)), expected, atol=1e-6)
    assert "32x20 px" in (job["out"] / "report.html").read_text()
    assert earsweep.sweep(own_ears, norms="channel", **job).rows_reused == 1
    with pytest.raises(EarsweepError, match="size was"):
        earsweep.sweep(own_ears, norms="channel", **job | {"size": "20x32"})

    store = earsweep.extract(own_ears, **job | {"out": tmp_path / "s.zarr"}).out
    stored = earsweep.sweep(store, size=(32, 20), norms="channel", out=tmp_path / "stored", device=device)
    np.testing.assert_allclose(metrics(stored), expected, atol=1e-6)
    with pytest.raises(EarsweepError, match="--size 32x20, not 20x32"):
        earsweep.sweep(store, size="20x32", out=tmp_path / "other")
