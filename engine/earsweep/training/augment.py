"""Augmentation with kornia, on the device that holds the batch."""

from collections.abc import Sequence

from kornia import augmentation
from torch import Tensor, nn


class Augment:
    """Applies the chosen random augmentations. None of them mirrors, since that would undo `--orient`."""

    def __init__(self, kinds: Sequence[str]) -> None:
        steps = {
            "shift": [augmentation.RandomAffine(15, (0.08, 0.08), (0.85, 1.15), padding_mode="border", p=1)],
            "colour": [
                augmentation.RandomBrightness((0.8, 1.2), p=0.8),
                augmentation.RandomContrast((0.7, 1.3), p=0.8),
                augmentation.RandomGrayscale(p=0.2),
            ],
            "erase": [augmentation.RandomErasing((0.02, 0.2), p=0.3)],
        }
        self._steps = nn.Sequential(*(step for kind, some in steps.items() if kind in kinds for step in some))

    def __call__(self, pixels: Tensor) -> Tensor:
        """Augment [B, S, S, 3] pixels in 0..255. The result has the same shape and range."""
        if not len(self._steps):
            return pixels
        return self._steps(pixels.permute(0, 3, 1, 2) / 255).permute(0, 2, 3, 1) * 255
