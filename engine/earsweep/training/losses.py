"""The losses of a training: CosFace on the embedding and on parts of a map, and distillation."""

from collections import Counter
from copy import deepcopy
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, cross_entropy, normalize, one_hot

from earsweep.core.errors import EarsweepError
from earsweep.core.norms import as_matrix
from earsweep.encoder.heads import pooling
from earsweep.features.capture import TracedNetwork
from earsweep.features.convnext import short_convnext
from earsweep.features.forward_tracer import tensors_in
from earsweep.features.layer import Layer, map_shape
from earsweep.features.network import Network

PART_DEPTH = 0.77  # of the layer that gives the parts, as a share of the network's operations
PART_GRID = 3  # parts along each side of its map, at most
PART_WIDTH = 128  # of a part's embedding
DISTILLATION_WEIGHT, MAP_DISTILLATION_WEIGHT = 30.0, 100.0  # of the mean cosine distance, beside CosFace


def sample_classes(labels: Tensor, classes: int, share: float, generator: torch.Generator) -> Tensor:
    """Return the classes in `labels` and random others, up to `share` of all, in ascending order."""
    chances = torch.rand(classes, generator=generator).index_fill_(0, labels, 2)
    return chances.topk(max(int(share * classes), len(labels.unique()))).indices.sort().values


class CosFace(nn.Module):
    """The CosFace loss over a sample of the classes."""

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


def _middle_layer(model: TracedNetwork) -> Layer:
    """Find the map nearest to `PART_DEPTH` that a hook can read: the output of a module that runs once."""
    if short := short_convnext(model.network):
        return model.layer(short.last_block)
    points = {layer: model.trace.locations[layer.name].point for layer in model.layers}
    calls = Counter(point.path for point in points.values() if not point.is_sum)
    maps = [
        layer
        for layer, point in points.items()
        if not point.is_sum and calls[point.path] == 1 and layer.values > layer.channels
    ]
    if not maps:
        raise EarsweepError(f"{model.name}: has no feature map to take parts from. Add --part-share 0.")
    target = PART_DEPTH * model.layers[-1].operations
    # A numbered container is a whole block, whereas a layer inside one may be only its residual branch.
    containers = {path.rpartition(".")[0] for path in calls}
    numbered = {path for path in containers if path.rpartition(".")[2].isdigit()}
    blocks = [layer for layer in maps if points[layer].path in numbered]
    return min(reversed(blocks or maps), key=lambda layer: abs(layer.operations - target))


class MiddleMap:
    """Reads the feature map on which the parts' loss and a map's distillation are taken."""

    def __init__(self, network: Network) -> None:
        # A copy, since tracing needs eval mode and rearranges the weights in memory.
        model = TracedNetwork(replace(network, module=deepcopy(network.module).eval()))
        self.layer = _middle_layer(model)
        self.shape = map_shape(self.layer, model.layers, model.size)
        self._location = model.trace.locations[self.layer.name]

    def run(self, module: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
        """Run the network, and return its embeddings and the [B, channels, positions] map."""
        found: list[Tensor] = []

        def keep(_module: nn.Module, _inputs: object, output: object) -> None:
            activations = self._location.per_image(next(tensors_in(output)))
            found.append(as_matrix(activations, self.layer.channel_axis).clone())  # it may be overwritten

        with module.get_submodule(self._location.point.path).register_forward_hook(keep):
            return module(images), found[0]


class PartLoss(nn.Module):
    """CosFace on each region of a middle layer's map, so that each must tell the subjects apart alone."""

    pooling: Tensor  # [positions, parts]

    def __init__(self, middle: MiddleMap, classes: int, scale: float, margin: float) -> None:
        super().__init__()
        weights = pooling(middle.layer, PART_GRID, middle.shape)
        self.register_buffer("pooling", weights, persistent=False)
        self.project = nn.Sequential(
            nn.Conv1d(middle.layer.channels, PART_WIDTH, 1, bias=False), nn.BatchNorm1d(PART_WIDTH)
        )
        self.head = CosFace(classes, PART_WIDTH, scale, margin, parts=weights.shape[1])

    def forward(self, maps: Tensor, labels: Tensor, sampled: Tensor) -> Tensor:
        return self.head(self.project(maps @ self.pooling), labels, sampled)


class DistillationLoss(nn.Module):
    """The loss of a student's embeddings against its teacher's features, through a linear map."""

    def __init__(self, width: int, teacher_width: int) -> None:
        super().__init__()
        self.bridge = nn.Linear(width, teacher_width, bias=False)

    def forward(self, embeddings: Tensor, targets: Tensor) -> Tensor:
        cosines = cosine_similarity(self.bridge(embeddings).float(), targets.float())
        return DISTILLATION_WEIGHT * (1 - cosines).mean()


class MapDistillationLoss(nn.Module):
    """The loss of a student's map against its teacher's, position by position, through one linear map."""

    def __init__(self, channels: int, teacher_channels: int) -> None:
        super().__init__()
        self.bridge = nn.Sequential(nn.BatchNorm1d(channels), nn.Conv1d(channels, teacher_channels, 1))

    def forward(self, maps: Tensor, targets: Tensor) -> Tensor:
        """Take [B, channels, positions] maps, and the teacher's centred [B, positions * channels]."""
        theirs = targets.float().unflatten(1, (maps.shape[2], -1)).mT
        theirs = normalize(theirs, dim=(0, 2))  # type: ignore[arg-type]  # each channel counts alike
        cosines = cosine_similarity(self.bridge(maps).float().flatten(1), theirs.flatten(1))
        return MAP_DISTILLATION_WEIGHT * (1 - cosines).mean()
