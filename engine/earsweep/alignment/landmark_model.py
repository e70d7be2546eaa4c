"""Landmarks from a model: one of `train --task landmarks`, or a TorchScript or ONNX file."""

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from earsweep.alignment.landmark_net import LandmarkNet
from earsweep.alignment.landmarks import MAX_FRACTION, without_markers
from earsweep.alignment.user_model import UserModel
from earsweep.core import tuning
from earsweep.core.batches import Batched, map_batches
from earsweep.core.device import move_module, to_device, to_host
from earsweep.core.errors import EarsweepError
from earsweep.imaging.windows import cut_windows
from earsweep.settings.base import option
from earsweep.settings.shared import MapSettings
from earsweep.store.fingerprint import file_fingerprint, fingerprint

MODEL_FLAGS = ("landmark_range", "landmark_padding")


class LandmarkModel(Protocol):
    size: int
    fingerprint: str

    def __call__(self, pixels: Tensor, sizes: Sequence[tuple[int, int]]) -> np.ndarray:
        """[B, size, size, 3] uint8, stretched from these widths and heights -> [B, K, 2] fractions."""


class TrainedLandmarks:
    def __init__(self, file: Path, device: torch.device) -> None:
        net = move_module(LandmarkNet.load(file), device)
        self.size = net.size
        self.fingerprint = file_fingerprint(file)
        self._run = Batched(net, tuning.VALIDATION_BATCH(device), device, replay=True)

    def __call__(self, pixels: Tensor, sizes: Sequence[tuple[int, int]]) -> np.ndarray:
        return to_host(self._run(pixels))[0]


class UserLandmarks:
    def __init__(self, file: Path, settings: MapSettings, device: torch.device) -> None:
        self._model = UserModel(file, settings.input_size, device, settings.landmark_range)
        self._padding = settings.landmark_padding
        self.size = self._model.size
        given = {name: value for name in MODEL_FLAGS if (value := getattr(settings, name))}
        self.fingerprint = fingerprint([file_fingerprint(file), self.size, *given.items()])

    def __call__(self, pixels: Tensor, sizes: Sequence[tuple[int, int]]) -> np.ndarray:
        if not self._padding:
            return np.concatenate([*map_batches(self._points, pixels, 64)])
        sides = np.array(sizes, np.float32)
        spans = self._padding * sides.max(1, keepdims=True) / sides  # of the square, in the image's sides
        windows = to_device(np.hstack([np.full_like(spans, 0.5), spans]), pixels.device)

        def padded(rows: range) -> np.ndarray:
            own = slice(rows.start, rows.stop)
            return self._points(cut_windows(pixels[own], windows[own], self.size, samples=2))

        points = np.concatenate([*map_batches(padded, range(len(pixels)), 64)])
        return (points - 0.5) * spans[:, None] + 0.5

    def _points(self, pixels: Tensor) -> np.ndarray:
        """Return x and y as fractions of the model's input, from its points or its heat maps."""
        output = self._model(pixels).cpu()
        if output.ndim == 4:
            height, width = output.shape[2:]
            peaks = output.flatten(2).argmax(2)
            found = torch.stack([(peaks % width + 0.5) / width, (peaks // width + 0.5) / height], 2)
            is_flat = output.amax((2, 3)) == output.amin((2, 3))
            return found.masked_fill(is_flat[..., None], torch.nan).numpy()
        if output.ndim == 2 and output.shape[1] % 2 == 0:
            output = output.unflatten(1, (-1, 2))
        if output.ndim != 3 or output.shape[2] != 2:
            raise EarsweepError(
                f"{self._model.name}: gives {list(output.shape)}. A landmark model must give points "
                "[B, K, 2] or [B, 2K], or heat maps [B, K, H, W]."
            )
        points = without_markers(output.numpy())
        in_pixels = (abs(points) > MAX_FRACTION).any((1, 2), keepdims=True)
        return np.where(in_pixels, (points + 0.5) / self.size, points)


def _holds_weights_alone(file: Path) -> bool:
    """Tell a file of `torch.save` from TorchScript, whose archive also has constants."""
    if not (file.is_file() and zipfile.is_zipfile(file)):
        return False
    with zipfile.ZipFile(file) as archive:
        names = {name.rpartition("/")[2] for name in archive.namelist()}
    return "data.pkl" in names and "constants.pkl" not in names


def load_landmark_model(settings: MapSettings, device: torch.device) -> LandmarkModel | None:
    """Load the model that `--landmarks` names. Return None if it names a folder, or is not given."""
    file = settings.landmarks if settings.landmarks and not settings.landmarks.is_dir() else None
    if file and not _holds_weights_alone(file):
        return UserLandmarks(file, settings, device)
    for name in MODEL_FLAGS:
        if getattr(settings, name):
            cause = "describes the input of a TorchScript or ONNX model, and --landmarks names none"
            raise EarsweepError(f"{option(name)} {cause}. Leave it out.")
    return TrainedLandmarks(file, device) if file else None
