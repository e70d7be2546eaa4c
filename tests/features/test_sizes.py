import json

import numpy as np
import pytest
import torch

import earsweep
from earsweep.features import handcrafted
from earsweep.features.blueprints import build
from earsweep.features.capture import TracedNetwork
from earsweep.features.checkpoint import HALF, read_checkpoint, save_checkpoint
from earsweep.features.layer import map_shape
from earsweep.features.models import load_network
from earsweep.features.network import Network, Preprocessing
from earsweep_kernels.cells import lbp_codes, uniform_bins
from tests.support import SMALL_FIT


def noise(*shape):
    return torch.randint(256, (2, *shape, 3), generator=torch.manual_seed(0), dtype=torch.uint8)


@pytest.mark.parametrize(("height", "width"), [(40, 24), (19, 33)])
def test_lbp_and_hog_of_a_rectangle_follow_their_definitions(height, width, device):
    pixels = noise(height, width)
    down, across = handcrafted.cell_axis(height), handcrafted.cell_axis(width)
    codes = torch.empty(2, height - 2, width - 2, dtype=torch.long)
    for y, x in np.ndindex(*codes.shape[1:]):
        codes[:, y, x] = lbp_codes(pixels[:, y : y + 3, x : x + 3]).flatten()
    votes = torch.eye(59)[uniform_bins(torch.device("cpu"))[codes].long()]
    cells = torch.einsum("uy,vx,nyxk->nuvk", down[:, 1:-1], across[:, 1:-1], votes)
    found = handcrafted.lbp(pixels.to(device)).cpu()
    torch.testing.assert_close(found, cells / cells.norm(dim=3, keepdim=True))

    padded = np.pad(pixels.numpy().astype(float), ((0, 0), (1, 1), (1, 1), (0, 0)), "edge")
    gradients = padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2] - 1j * (padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1])
    strongest = (gradients.real**2 + gradients.imag**2).argmax(3)[..., None]
    gradients = np.take_along_axis(gradients, strongest, 3)
    gaps = np.abs((np.angle(gradients) * 9 / 2 / np.pi - 0.5 - np.arange(9) + 4.5) % 9 - 4.5)
    votes = torch.tensor(np.abs(gradients) * (1 - gaps).clip(0)).float()
    cells = torch.einsum("uy,vx,nyxk->nuvk", down, across, votes)
    found = handcrafted._cell_sums("hog", pixels.to(device), handcrafted.cell_axis).cpu()
    torch.testing.assert_close(found, cells, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize(
    ("model", "layer", "expected"),
    [("test_resnet", "layer2.0", (8, 4)), ("test_vit", "blocks.1", (4, 2)), ("test_vit", "head", (1, 1))],
)
def test_a_layer_knows_its_rows_and_columns(model, layer, expected):
    traced = TracedNetwork(load_network(model, (64, 32), random_weights=True))
    assert map_shape(traced.layer(layer), traced.layers, traced.size) == expected
    assert traced.cache_points


def test_a_default_size_that_is_not_square_is_kept():
    module = torch.nn.Conv2d(3, 4, 1)
    module.pretrained_cfg = {"input_size": (3, 24, 16)}
    assert earsweep.layers(module)[0].shape == (4, 24, 16)


@pytest.mark.parametrize(("size", "margin"), [(16, 0), (16, 0.5), ((24, 16), 0)])
def test_a_checkpoint_has_the_current_version(size, margin, tmp_path):
    options = {"width": 8, "depth": 1, "size": size, "patch": 8, "embedding": 8}
    blueprint = {"library": "vit", "options": options}
    given = {"blueprint": blueprint, "preprocessing": Preprocessing(margin=margin)}
    save_checkpoint(tmp_path / "a.pt", Network("tiny", build(blueprint), size, HALF, HALF, **given))
    content, network = read_checkpoint(tmp_path / "a.pt"), load_network(str(tmp_path / "a.pt"), size, False)
    assert (content["format_version"], network.size, network.preprocessing.margin) == (2, size, margin)
    assert content["preparation"]["margin"] == margin and "bgr" not in content["network"]


@pytest.mark.parametrize("size", [32, (48, 32)])
def test_an_encoder_has_the_current_version(size, own_ears, tmp_path):
    made = earsweep.fit(own_ears, out=tmp_path / "e", **SMALL_FIT | {"size": size})
    assert json.loads((made.out / "encoder.json").read_text())["format_version"] == 3
    assert earsweep.embed(own_ears, encoder=made.out, out=tmp_path / "t.npz").images == 12
