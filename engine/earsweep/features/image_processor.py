"""What a transformers model's image processor does to pixel values, measured by running it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from earsweep.core.errors import EarsweepError, first_line
from earsweep.features.network import IMAGENET_MEAN, IMAGENET_STD

# Black and white give each channel's offset and scale. The others show the order, and test the line.
_COLOURS = np.array([(0, 0, 0), (255, 255, 255), (200, 30, 90), (60, 130, 240), (7, 251, 128)])
_SIDE = 256


class Normalisation(NamedTuple):
    """The fields of a `Network` that turn pixels into its input."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool = False

    def gives(self, values: np.ndarray, tolerance: float) -> bool:
        """Return whether it turns `_COLOURS` into these values, within a share of their range."""
        ours = (_COLOURS / 255 - self.mean) / self.std
        gap = np.abs((ours[:, ::-1] if self.bgr else ours) - values).max()
        return bool(gap <= tolerance * np.ptp(values))


def _declared(settings: Mapping[str, Any]) -> Normalisation:
    """Return the mean and deviation that the processor's JSON states, with ImageNet's for what it omits."""
    if not settings.get("do_normalize", True):
        return Normalisation((0.0,) * 3, (1.0,) * 3)
    stated = settings.get("image_mean"), settings.get("image_std")
    mean, std = (
        default if value is None else tuple(np.resize(value, 3).tolist())
        for value, default in zip(stated, (IMAGENET_MEAN, IMAGENET_STD), strict=True)
    )
    return Normalisation(mean, std)


def _processed_colours(processor: Any) -> np.ndarray:
    """Return the [colours, 3] values that flat images get, which no resize or crop changes."""
    values = []
    for colour in _COLOURS:
        image = Image.new("RGB", (_SIDE, _SIDE), tuple(colour.tolist()))
        (pixels,) = processor(image, return_tensors="pt")["pixel_values"]
        _, height, width = pixels.shape
        values.append(pixels[:, height // 2, width // 2].double().numpy())
    return np.stack(values)


def _measured(values: np.ndarray, declared: Normalisation) -> Normalisation:
    """Find the normalisation that gives these values. The declared numbers stay exact where they hold."""
    for bgr in (False, True):
        black, white = values[:2, ::-1] if bgr else values[:2]
        if (black == white).any():
            break
        if declared._replace(bgr=bgr).gives(values, 1e-6):
            return declared._replace(bgr=bgr)
        # Rounded, so that the last bits of another machine's arithmetic do not change a run's identity.
        mean, std = (tuple(float(f"{x:.6g}") + 0 for x in each / (white - black)) for each in (-black, 1))
        if Normalisation(mean, std, bgr).gives(values, 2e-5):
            return Normalisation(mean, std, bgr)
    raise ValueError("it does more than scale, shift and reverse the channels")


def processor_normalisation(
    transformers: Any, repo: str, settings: Mapping[str, Any], may_guess: bool
) -> Normalisation:
    """Return what the repository's image processor, whose JSON is `settings`, does to pixel values."""
    declared, processor = _declared(settings), None
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(repo, trust_remote_code=False)
        return _measured(_processed_colours(processor), declared)
    except Exception as error:  # transformers raises many kinds
        is_stated = processor is None and settings.get("image_mean") and settings.get("image_std")
        if may_guess or is_stated:
            return declared
        cause = f"its image processor cannot be reproduced ({first_line(error)})"
        raise EarsweepError(
            f"{repo}: {cause if settings else 'names no image processor'}, so its normalisation is unknown. "
            "Give --mean and --std, or save it to a folder with the preprocessor_config.json of its training."
        ) from error
