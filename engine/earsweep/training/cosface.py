"""CosFace over a sample of the classes."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, one_hot


def sample_classes(labels: Tensor, classes: int, share: float, generator: torch.Generator) -> Tensor:
    """Return the classes in `labels` and random others, up to `share` of all, in ascending order."""
    chances = torch.rand(classes, generator=generator).index_fill_(0, labels, 2)
    return chances.topk(max(int(share * classes), len(labels.unique()))).indices.sort().values


class CosFace(nn.Module):
    def __init__(self, classes: int, width: int, scale: float, margin: float, parts: int = 0) -> None:
        """With `parts`, embeddings are [B, width, parts], and each part has a softmax of its own."""
        super().__init__()
        shape = (width, parts) if parts else (width,)
        self.centres = nn.Parameter(0.01 * torch.randn(classes, *shape))
        self._scale = scale
        self._margin = margin

    def forward(self, embeddings: Tensor, labels: Tensor, sampled: Tensor) -> Tensor:
        """The mean cross-entropy of scale * (cosine - margin for the true class), in fp32."""
        with torch.autocast(embeddings.device.type, enabled=False):
            values, centres = torch.atleast_3d(embeddings.float(), self.centres.index_select(0, sampled))
            cosines = torch.einsum("bwp,cwp->bcp", normalize(values), normalize(centres))
            targets = torch.searchsorted(sampled, labels)
            margins = self._margin * one_hot(targets, len(sampled))[..., None]
            return cross_entropy(self._scale * (cosines - margins), targets[:, None].expand_as(cosines[:, 0]))
