"""A loss on parts: each region of a middle layer's map must tell the subjects apart by itself."""

from collections import Counter
from copy import deepcopy
from dataclasses import replace

from torch import Tensor, nn

from earsweep.core.errors import EarsweepError
from earsweep.core.norms import as_matrix
from earsweep.encoder.heads import pooling
from earsweep.features.capture import TracedNetwork
from earsweep.features.forward_tracer import tensors_in
from earsweep.features.layer import Layer, map_shape
from earsweep.features.network import Network
from earsweep.training.cosface import CosFace

DEPTH = 0.77  # of the layer, as a share of the network's operations
GRID = 3  # parts along each side of its map, at most
WIDTH = 128  # of a part's embedding


def _middle_layer(model: TracedNetwork) -> Layer:
    """Find the map nearest to `DEPTH` that a hook can read: the output of a module that runs only once."""
    points = {layer: model.trace.locations[layer.name].point for layer in model.layers}
    calls = Counter(point.path for point in points.values() if not point.is_sum)
    maps = [
        layer
        for layer, point in points.items()
        if not point.is_sum and calls[point.path] == 1 and layer.values > layer.channels
    ]
    if not maps:
        raise EarsweepError(f"{model.name}: has no feature map to take parts from. Add --part-share 0.")
    target = DEPTH * model.layers[-1].operations
    # A numbered container is a whole block, whereas a layer inside one may be only its residual branch.
    containers = {path.rpartition(".")[0] for path in calls}
    numbered = {path for path in containers if path.rpartition(".")[2].isdigit()}
    blocks = [layer for layer in maps if points[layer].path in numbered]
    return min(reversed(blocks or maps), key=lambda layer: abs(layer.operations - target))


class PartLoss(nn.Module):
    """CosFace on each part, with class centres of its own. It is used in training only."""

    pooling: Tensor  # [positions, parts]

    def __init__(self, network: Network, classes: int, scale: float, margin: float) -> None:
        super().__init__()
        # A copy, since tracing needs eval mode and rearranges the weights in memory.
        model = TracedNetwork(replace(network, module=deepcopy(network.module).eval()))
        self.layer = _middle_layer(model)
        self._location = model.trace.locations[self.layer.name]
        weights = pooling(self.layer, GRID, map_shape(self.layer, model.layers, model.size))
        self.register_buffer("pooling", weights, persistent=False)
        self.project = nn.Sequential(
            nn.Conv1d(self.layer.channels, WIDTH, 1, bias=False), nn.BatchNorm1d(WIDTH)
        )
        self.head = CosFace(classes, WIDTH, scale, margin, parts=weights.shape[1])

    def forward(
        self, module: nn.Module, images: Tensor, labels: Tensor, sampled: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Run the network, and return its embeddings and the loss of its parts."""
        found: list[Tensor] = []  # [B, channels, parts]

        def keep(_module: nn.Module, _inputs: object, output: object) -> None:
            activations = self._location.per_image(next(tensors_in(output)))
            found.append(as_matrix(activations, self.layer.channel_axis) @ self.pooling)

        with module.get_submodule(self._location.point.path).register_forward_hook(keep):
            values = module(images)
        return values, self.head(self.project(*found), labels, sampled)
