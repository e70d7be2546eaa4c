"""Every network in `landmarks/` must give the same points in every later release."""

import lzma
from pathlib import Path

import numpy as np
import pytest
import torch

from earsweep.alignment.landmark_model import load_landmark_model
from earsweep.settings.shared import MapSettings
from tests.support import coordinates


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parent.glob("landmarks/*")), ids=lambda path: path.name
)
def test_an_old_landmark_network_gives_its_points(path, tmp_path):
    (tmp_path / "model.pt").write_bytes(lzma.decompress(path.read_bytes()))
    model = load_landmark_model(MapSettings(landmarks=tmp_path / "model.pt"), torch.device("cpu"))
    (found,) = model(torch.tensor(coordinates(96, 96))[None], [(96, 96)])
    np.testing.assert_allclose(found, [[0.4906, 0.4905], [0.5, 0.5], [0.5088, 0.5089]], atol=2e-4)
