"""The heat-map network that `train --task landmarks` trains, and its file."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from earsweep.alignment.compact import SIZE, CompactNet
from earsweep.core.errors import EarsweepError, first_line
from earsweep.features.network import IMAGENET_MEAN, IMAGENET_STD, Network
from earsweep.features.weights import read_tensors
from earsweep.store.atomic import atomic_write
from earsweep.store.folder import require_readable

FORMAT, VERSION = "earsweep landmark network", 1
OVERHANG = 0.1  # of the frame, that the heat maps cover beyond each edge: a tight crop cuts off some points


class LandmarkNet(nn.Module):
    """Gives one heat map per landmark. A landmark is its map's centre of mass."""

    size = SIZE

    def __init__(self, points: int, pretrained: bool) -> None:
        super().__init__()
        self.points = points
        self.heat_maps = CompactNet(pretrained, points, width=64)
        self._network = Network(FORMAT, self.heat_maps, SIZE, IMAGENET_MEAN, IMAGENET_STD)

    def logits(self, pixels: Tensor) -> Tensor:
        """Return [B, K, N, N] heat maps in fp32, for [B, S, S, 3] pixels in 0..255."""
        return self.heat_maps(self._network.normalise(pixels)).float()

    @staticmethod
    def cells(logits: Tensor) -> Tensor:
        """Return the [N * N, 2] x and y of the heat maps' cells, as fractions of the frame."""
        steps = torch.linspace(-OVERHANG, 1 + OVERHANG, logits.shape[3], device=logits.device)
        return torch.stack(torch.meshgrid(steps, steps, indexing="xy"), 2).flatten(0, 1)

    def forward(self, pixels: Tensor) -> Tensor:
        """Return [B, K, 2] x and y, as fractions of the frame."""
        logits = self.logits(pixels)
        return logits.flatten(2).softmax(2) @ self.cells(logits)

    def save(self, path: Path, **more: Any) -> None:
        weights = {name: tensor.cpu() for name, tensor in self.state_dict().items()}
        content = {"format": FORMAT, "format_version": VERSION, "points": self.points, "weights": weights}
        with atomic_write(path) as file:
            torch.save(content | more, file)

    @classmethod
    def load(cls, path: Path) -> "LandmarkNet":
        content = read_tensors(path)
        if content.get("format") != FORMAT:
            remedy = "Give the model.pt of `train --task landmarks`, a TorchScript file or an ONNX file."
            raise EarsweepError(f"{path}: holds weights, but no landmark network. {remedy}")
        require_readable(path, content["format_version"], VERSION)
        try:
            net = cls(content["points"], pretrained=False)
            net.load_state_dict(content["weights"])
        except (KeyError, RuntimeError) as error:
            raise EarsweepError(f"{path}: is damaged ({first_line(error)}). Train it again.") from error
        return net.eval()
