"""Augmentation with kornia, a batch at a time, on the device that holds it."""

from collections.abc import Callable, Sequence

import torch
from kornia import augmentation, enhance
from kornia.geometry import resize
from torch import Tensor

from earsweep.encoder.views import MAX_ANGLE, change_pose

# The ranges of the angle, the zoom, the stretch, the shear and the two shifts
_POSES = ((-MAX_ANGLE, MAX_ANGLE), (0.85, 1.15), (0.8, 1.2), (-0.2, 0.2), (-0.12, 0.12), (-0.12, 0.12))


def _uniform(images: Tensor, low: float, high: float, channels: int = 1) -> Tensor:
    """Draw [B, channels, 1, 1] values on the images' device, so that the host never waits for it."""
    return torch.rand(len(images), channels, 1, 1, device=images.device) * (high - low) + low


def _pose(images: Tensor) -> Tensor:
    """Rotate, zoom, stretch, shear and shift each image."""
    return change_pose(images, *(_uniform(images, low, high)[:, 0] for low, high in _POSES))


def _recolour(images: Tensor) -> Tensor:
    """Change saturation, contrast, brightness and white balance. One image in five turns grey."""
    saturation = _uniform(images, 0.5, 1.5) * (_uniform(images, 0, 1) > 0.2)
    images = enhance.adjust_saturation_with_gray_subtraction(images, saturation)
    images = enhance.adjust_contrast_with_mean_subtraction(images, _uniform(images, 0.6, 1.4))
    gains = _uniform(images, 0.7, 1.3) * _uniform(images, 0.9, 1.1, channels=3)
    return enhance.adjust_brightness_accumulative(images, gains)


def _degrade(images: Tensor) -> Tensor:
    """Blur one image in three, and cover a rectangle of one in three with the image's mean colour."""
    height, width = images.shape[2:]
    small = resize(images, (-(-height // 4), -(-width // 4)), "area")
    blur = _uniform(images, 0.3, 1) * (_uniform(images, 0, 3) < 1)
    images = images.lerp(resize(small, (height, width)), blur)
    x = torch.linspace(0, 1, width, device=images.device) - _uniform(images, 0, 1)
    y = torch.linspace(0, 1, height, device=images.device)[:, None] - _uniform(images, 0, 1)
    is_inside = (x.abs() < _uniform(images, 0.1, 0.3)) & (y.abs() < _uniform(images, 0.1, 0.3))
    return torch.where(is_inside & (_uniform(images, 0, 3) < 1), images.mean((2, 3), True), images)


class Augment:
    """Applies the chosen random augmentations."""

    def __init__(self, kinds: Sequence[str]) -> None:
        steps: dict[str, list[Callable[[Tensor], Tensor]]] = {
            "turn": [_pose],
            "recolour": [_recolour],
            "degrade": [_degrade],
            "shift": [augmentation.RandomAffine(15, (0.08, 0.08), (0.85, 1.15), padding_mode="border", p=1)],
            "colour": [
                augmentation.RandomBrightness((0.8, 1.2), p=0.8),
                augmentation.RandomContrast((0.7, 1.3), p=0.8),
                augmentation.RandomGrayscale(p=0.2),
            ],
            "erase": [augmentation.RandomErasing((0.02, 0.2), p=0.3)],
        }
        self._steps = [step for kind, some in steps.items() if kind in kinds for step in some]

    def __call__(self, pixels: Tensor, mirror: Tensor | None = None) -> Tensor:
        """Augment [B, H, W, 3] pixels in 0..255, and mirror those that [B] `mirror` marks."""
        if mirror is not None:
            pixels = torch.where(mirror[:, None, None, None], pixels.flip(2), pixels)
        if not self._steps:
            return pixels
        images = pixels.permute(0, 3, 1, 2) / 255
        for step in self._steps:
            images = step(images)
        return images.permute(0, 2, 3, 1) * 255
