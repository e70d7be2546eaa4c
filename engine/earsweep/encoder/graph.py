"""An encoder as one module, from resized 8-bit pixels to the template. `embed` and ONNX run the same ops."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from earsweep.core import tuning
from earsweep.core.batches import map_images
from earsweep.core.errors import EarsweepError
from earsweep.core.size import height_width
from earsweep.encoder.heads import Head
from earsweep.features.capture import TracedNetwork
from earsweep.features.truncated import TruncatedModel, hooked


class Branch(nn.Module):
    """One network, and a head on each of some layers."""

    def __init__(self, model: TracedNetwork, heads: Sequence[Head]) -> None:
        super().__init__()
        self.model = model
        self.heads = list(heads)
        self.truncated = TruncatedModel(model, [head.layer for head in heads])
        self.head = nn.ModuleList(heads)

    def forward(self, pixels: Tensor, fitted: bool) -> list[Tensor]:
        heads = [head if fitted else head.gather for head in self.heads]
        return self.truncated(pixels, lambda index, activations: heads[index](activations))


class EncoderGraph(nn.Module):
    """Takes one oriented and aligned [B, H, W, 3] uint8 tensor for each of `sizes`, and gives templates."""

    def __init__(self, branches: Sequence[Branch], projection: nn.Linear | None = None) -> None:
        super().__init__()
        self.branches = list(branches)
        self.branch = nn.ModuleList(branches)
        self.projection = projection
        self.sizes = sorted({branch.model.size for branch in branches}, key=height_width, reverse=True)

    @property
    def heads(self) -> list[Head]:
        return [head for branch in self.branches for head in branch.heads]

    def features(self, *pixels: Tensor, fitted: bool = True) -> Tensor:
        """Run the networks and concatenate their heads' outputs. Until `fitted`, heads only `gather`."""
        inputs = dict(zip(self.sizes, pixels, strict=True))
        parts = [part for branch in self.branches for part in branch(inputs[branch.model.size], fitted)]
        return torch.cat(parts, 1)

    def project(self, features: Tensor) -> Tensor:
        return features if self.projection is None else normalize(self.projection(features))

    def forward(self, *pixels: Tensor) -> Tensor:
        return self.project(self.features(*pixels))

    def batched_features(self, pixels: Sequence[Tensor], device: torch.device, fitted: bool = True) -> Tensor:
        """Compute `features` for any number of images, in batches. The result stays on the device."""
        run = partial(self.features, fitted=fitted)
        with hooked(self):
            return map_images(run, pixels, tuning.ENCODER_BATCH(device), device)

    def templates(self, pixels: Sequence[Tensor], device: torch.device) -> Tensor:
        """Compute the fp32 templates of any number of images, and return them on the CPU."""
        # The projection is large, so it is read once for all batches.
        templates = self.project(self.batched_features(pixels, device)).cpu()
        if not templates.isfinite().all():
            raise EarsweepError("The encoder gives NaN or infinite values. Check its model.")
        return templates
