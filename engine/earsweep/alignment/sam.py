"""Ear masks from SAM 2.1, with no training.

The crop says roughly where the ear is, but not how wide its margin is. So SAM gets four boxes, for narrow
to wide margins, on the image and on its mirror image. Its 24 masks vote, weighted by how earlike they are.
"""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from earsweep.alignment.geometry import filled_hull, hull, largest_part
from earsweep.core import tuning
from earsweep.core.errors import EarsweepError, require_regular_tree
from earsweep.features.hub import unavailable
from earsweep.features.network import IMAGENET_MEAN, IMAGENET_STD, Network
from earsweep.features.transformers_storage import quiet_transformers
from earsweep_kernels.fan import CANVAS
from earsweep_kernels.threads import in_threads

# SAM was trained at 1,024 px, but an ear fills its crop: 256 px is far less work and nearly as good.
DEFAULT_SIZE = 256
BORDER = 1 / 8  # of SAM's input, on each side; SAM does not cut out what touches its frame
INSETS = (0.0, 0.05, 0.10, 0.17)  # of the boxes, from the crop's edges
PLAUSIBLE_AREA = (0.22, 0.9)  # of the crop
OVAL = 0.78  # the share of its bounding box that an upright ellipse fills
TEMPERATURE = 0.35


class Sam:
    """The `Segmenter` that prompts SAM 2 with boxes."""

    def __init__(self, repo: str, size: int | None, device: torch.device) -> None:
        self._side = size or DEFAULT_SIZE
        self._device = device
        if self._side % 64:
            raise EarsweepError(f"--input-size {size}: SAM needs a multiple of 64, such as 512.")
        self._border = int(self._side * BORDER)
        self.size = self._side - 2 * self._border
        self.batch = tuning.SAM_BATCH(device)
        require_regular_tree(Path(repo))
        with quiet_transformers("transformers, which SAM needs,") as transformers:
            try:
                config = transformers.Sam2Config.from_pretrained(repo)
                config.prompt_encoder_config.image_size = self._side
                config.vision_config.backbone_feature_sizes = [[self._side // s] * 2 for s in (4, 8, 16)]
                model, report = transformers.Sam2Model.from_pretrained(
                    repo, config=config, output_loading_info=True
                )
                if report["missing_keys"]:
                    raise ValueError("it is no SAM 2 checkpoint")
            except Exception as error:  # the hub's client raises many kinds
                raise unavailable(repo, error, "give --masks") from error
        self._network = Network(repo, model.eval(), self._side, IMAGENET_MEAN, IMAGENET_STD)
        self.fingerprint = self._network.fingerprint()
        model.to(device)

    def __call__(self, pixels: Tensor) -> np.ndarray:
        masks, confidence = (part.chunk(2) for part in self._candidates(torch.cat([pixels, pixels.flip(2)])))
        both = torch.cat([masks[0], masks[1].flip(3)], 1).numpy(), torch.cat(confidence, 1).numpy()
        return np.stack(in_threads(lambda one: vote(*one), zip(*both, strict=True)))

    @torch.no_grad()
    def _candidates(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits of each image's candidate masks, and SAM's predictions of their IoU."""
        images = self._network.normalise(pixels.to(self._device))
        images = functional.pad(images, [self._border] * 4, "replicate")
        fractions = torch.tensor([[i, i, 1 - i, 1 - i] for i in INSETS], device=self._device)
        boxes = fractions * self.size + self._border
        found = self._network.module(images.contiguous(), input_boxes=boxes.repeat(len(images), 1, 1))
        inner = slice(self._border // 4, -self._border // 4)  # masks come at a quarter of the size
        masks = found.pred_masks.flatten(1, 2)[..., inner, inner]
        return functional.interpolate(masks, CANVAS, mode="bilinear").cpu(), found.iou_scores.flatten(1).cpu()


def vote(logits: np.ndarray, confidence: np.ndarray) -> np.ndarray:
    """Merge [K, S, S] mask logits and SAM's [K] predicted IoUs into [S, S] scores above zero on the ear."""
    merit = confidence + np.array([_earlike(candidate) for candidate in logits])
    weights = np.exp((merit - merit.max()) / TEMPERATURE)
    return np.average(np.tanh(logits / 2), 0, weights)  # 2 p - 1


def _earlike(logits: np.ndarray) -> float:
    """Score a mask: an ear covers much of its crop, fills its hull, is crisp, is no box, avoids the frame."""
    region = logits > 0
    outline = filled_hull(hull(largest_part(region)), region.shape)
    plausible = PLAUSIBLE_AREA[0] < outline.mean() < PLAUSIBLE_AREA[1]
    solid = (region & outline).sum() / max(1, outline.sum())
    crisp = (logits > 1).sum() / max(1, (logits > -1).sum())
    boxy = max(0, outline.sum() / max(1, outline.any(0).sum() * outline.any(1).sum()) - OVAL)
    on_frame = np.mean([outline[0], outline[-1], outline[:, 0], outline[:, -1]])
    return float(plausible + solid + crisp - 2 * boxy - on_frame)
