"""What several test files need. The `plain_` functions follow the definitions and share no product code."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score, roc_curve
from torch import nn
from typer.testing import CliRunner

from earsweep.cli.app import app

ROOT = Path(__file__).parent.parent
REFERENCE = ROOT.parent / "shared" / "reference"
SMALL_FIT = {
    "model": "test_resnet",
    "random_weights": True,
    "size": 48,
    "layers": "act1,layer2",
    "orient": "none",
}
SMALL_BENCH = {"images": 8, "values": 8, "dense": 8, "repeats": 2, "seconds": 0.001}


class TinyNet(nn.Module):
    """Overwrites its tensors wherever it can, and calls one module twice."""

    def __init__(self, seed=0):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.stem = nn.Conv2d(3, 6, 3, 2, 1)
            self.conv = nn.Conv2d(6, 6, 3, 1, 1)
            self.act = nn.ReLU(inplace=True)
            self.head = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Dropout(), nn.Linear(24, 9))

    def forward(self, images):
        shortcut = self.act(self.stem(images))
        branch = self.conv(shortcut)
        branch += shortcut
        return self.head(self.act(branch))

    @torch.no_grad()
    def plain_layers(self, images):
        stem = self.stem(images)
        conv = self.conv(stem.relu())
        total = conv + stem.relu()
        pooled = self.head[0](total.relu())
        return {
            "stem": stem,
            "act": stem.relu(),
            "conv": conv,
            "add": total,
            "act#2": total.relu(),
            "head.0": pooled,
            "head.1": pooled.flatten(1),
            "head.3": self.head[3](pooled.flatten(1)),
        }


def plain_images(files, size):
    resized = [Image.open(file).convert("RGB").resize((size, size), Image.BILINEAR) for file in files]
    scaled = (np.stack(resized) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return torch.tensor(scaled, dtype=torch.float32).permute(0, 3, 1, 2)


def plain_scores(layer, norm, centred=False):
    """[N, channels, ...] -> [N, N] in float64."""
    x = np.asarray(layer, np.float64).reshape(*layer.shape[:2], -1)
    slices = {
        "channel": x,
        "patch": x.transpose(0, 2, 1),
        "whole": x.reshape(len(x), 1, -1),
        "spatial-mean": x.mean(2)[:, None],
        "channel-mean": x.mean(1)[:, None],
    }[norm]
    lengths = np.linalg.norm(slices, axis=2, keepdims=True)
    unit = slices / np.where(lengths == 0, 1, lengths)
    if centred:
        return plain_scores(unit - unit.mean(0), "whole")
    return np.einsum("asv,bsv->ab", unit, unit) / unit.shape[1]


def plain_metrics(genuine, scores):
    fmr, hits, _ = roc_curve(genuine, scores)
    return np.interp(0, fmr - (1 - hits), fmr), roc_auc_score(genuine, scores)


def read_csv(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def metrics(result):
    return np.array([(row.eer, row.auc) for row in result.rows])


def environment(**extra):
    roots = [ROOT / "engine", ROOT / "kernels", ROOT, *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, roots))} | extra


def python(*arguments, env=None, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment(**env or {}), capture_output=True, text=True, **options)


def call(*arguments, code=0):
    result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def coordinates(width=112, height=112):
    """A picture whose red is 2x and whose green is 2y."""
    y, x = np.mgrid[:height, :width]
    return np.dstack([2 * x, 2 * y, np.full_like(x, 200)]).astype(np.uint8)


def oval(width=112, height=112, centre=(0.52, 0.48), radii=(0.25, 0.42), turn=0.3):
    y, x = np.mgrid[:height, :width]
    x, y = (x + 0.5) / width - centre[0], (y + 0.5) / height - centre[1]
    across, along = x * np.cos(turn) + y * np.sin(turn), y * np.cos(turn) - x * np.sin(turn)
    return (across / radii[0]) ** 2 + (along / radii[1]) ** 2 <= 1


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels * np.uint8(255) if pixels.dtype == bool else pixels).save(path, **options)
    return path


def load(path):
    return np.asarray(Image.open(path)).astype(int)


def need_weights(repo):
    from huggingface_hub import snapshot_download

    try:
        snapshot_download(repo, allow_patterns=["config.json", "model.safetensors"])
    except Exception as error:
        pytest.skip(f"{repo} cannot be downloaded: {error}")
