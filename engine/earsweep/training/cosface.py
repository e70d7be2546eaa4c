"""CosFace over a sample of the classes."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, one_hot


def sample_classes(labels: Tensor, classes: int, share: float, generator: torch.Generator) -> Tensor:
    """Ascending: the classes in `labels`, filled up at random to `share` of all."""
    chances = torch.rand(classes, generator=generator).index_fill_(0, labels, 2)
    return chances.topk(max(int(share * classes), len(labels.unique()))).indices.sort().values


class CosFace(nn.Module):
    def __init__(self, classes: int, width: int, scale: float, margin: float) -> None:
        super().__init__()
        self.centres = nn.Parameter(0.01 * torch.randn(classes, width))
        self._scale, self._margin = scale, margin

    def forward(self, embeddings: Tensor, labels: Tensor, sampled: Tensor) -> Tensor:
        """The mean cross-entropy of scale * (cosine - margin for the true class), in fp32."""
        with torch.autocast(embeddings.device.type, enabled=False):
            cosines = normalize(embeddings.float()) @ normalize(self.centres.index_select(0, sampled)).T
            targets = torch.searchsorted(sampled, labels)
            return cross_entropy(
                self._scale * (cosines - self._margin * one_hot(targets, len(sampled))), targets
            )
