"""What a segmenter is, how one is chosen, and how its output becomes a checked mask."""

from pathlib import Path
from typing import Protocol

import cv2
import numpy as np
import torch
from torch import Tensor

from earsweep.alignment.compact import Compact
from earsweep.alignment.geometry import ellipse, largest_part, stretch, thickness
from earsweep.alignment.sam import Sam
from earsweep.alignment.user_model import UserModel
from earsweep.core.errors import EarsweepError
from earsweep.store.fingerprint import file_fingerprint
from earsweep_kernels.fan import CANVAS

# A model's mask of an ear crop is not believed outside these shares of the frame.
MIN_AREA, MAX_AREA, MIN_THICKNESS = 0.08, 0.97, 0.2


class Segmenter(Protocol):
    size: int
    batch: int
    fingerprint: str

    def __call__(self, pixels: Tensor) -> np.ndarray:
        """[B, size, size, 3] uint8 -> [B, H, W] scores over the whole frame, above zero on the ear."""


class UserSegmenter:
    def __init__(self, file: Path, size: int | None, device: torch.device) -> None:
        self._model = UserModel(file, size, device)
        self.size = self._model.size
        self.batch = self._model.batch
        self.fingerprint = file_fingerprint(file)

    def __call__(self, pixels: Tensor) -> np.ndarray:
        output = self._model(pixels).cpu().numpy()
        if output.ndim == 4 and output.shape[1] == 2:
            return output[:, 1] - output[:, 0]
        if output.ndim == 4 and output.shape[1] == 1:
            output = output[:, 0]
        if output.ndim != 3:
            raise EarsweepError(
                f"{self._model.name}: gives {list(output.shape)}. A segmenter must give [B, H, W], "
                "[B, 1, H, W], or [B, 2, H, W] with the ear second."
            )
        are_probabilities = ((output >= 0) & (output <= 1)).all((1, 2), keepdims=True)
        return output - 0.5 * are_probabilities


def load_segmenter(name: str, size: int | None, device: torch.device) -> Segmenter:
    """Load what `--segmenter` names: SAM 2, a distilled network, or the user's own model."""
    if name.startswith("hf:"):
        return Sam(name.removeprefix("hf:"), size, device)
    if not Path(name).is_file():
        raise EarsweepError(f"--segmenter {name}: no such file. Give a model file, or hf:REPO for a SAM 2.")
    if name.endswith(".safetensors"):
        return Compact.load(Path(name), device)
    return UserSegmenter(Path(name), size, device)


def checked_mask(scores: np.ndarray, size: tuple[int, int]) -> tuple[np.ndarray, str]:
    """Turn scores into one solid mask of `size`. An implausible one becomes an ellipse, with a note why."""
    scores = np.nan_to_num(scores, nan=-1, posinf=1, neginf=-1)
    region = _solid(stretch(scores, CANVAS, CANVAS) > 0)
    if region.mean() > MAX_AREA:
        fault = "is the whole frame"
    elif region.any() and thickness(region) < MIN_THICKNESS:
        fault = "is a sliver"
    elif region.mean() < MIN_AREA or not (mask := _solid(stretch(scores, *size) > 0)).any():
        fault = "is empty or tiny"
    else:
        return mask, ""
    return ellipse(*size), f"the model's mask {fault}: used the ellipse"


def _solid(region: np.ndarray) -> np.ndarray:
    """Keep the largest connected component, and fill its holes."""
    part = largest_part(region).astype(np.uint8)
    contours, _ = cv2.findContours(part, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return cv2.drawContours(np.zeros(region.shape, np.uint8), contours, -1, (1,), cv2.FILLED) > 0
