"""How the two default networks, ConvNeXt-T and its student, are fine-tuned: without their last stage.

No encoder reads that stage, and without it training is faster and no worse.
"""

from dataclasses import dataclass, replace

from earsweep.features.network import Network
from earsweep.features.timm_models import leave_out
from earsweep.settings.shared import BACKBONE, STUDENT

LAST_STAGE = ("stages.3.downsample.1", "stages.3.blocks", "head.norm")  # its first normalisation stays
_BLOCK = "backbone.stages.2.blocks"


@dataclass(frozen=True)
class ShortConvNeXt:
    """What `train` and `fit` need to know of one such network."""

    last_block: str
    layers: tuple[str, ...]  # of its encoder; the blocks beyond come to suit only the training people
    learning_rate: float
    frozen: tuple[str, ...] = ()
    max_parameters: int | None = None  # of its encoder, with the projection


SHORT_CONVNEXTS = {
    BACKBONE: ShortConvNeXt(
        last_block=f"{_BLOCK}.8",
        layers=(f"{_BLOCK}.4.mlp.act", f"{_BLOCK}.5.mlp.act", f"{_BLOCK}.6"),
        learning_rate=7e-4,
        frozen=("backbone.stem", "backbone.stages.0"),
    ),
    # Its limit leaves 256 values, and stays under 2 million with the constants of an ONNX graph.
    STUDENT: ShortConvNeXt(f"{_BLOCK}.5", (f"{_BLOCK}.4",), learning_rate=2e-3, max_parameters=1_935_000),
}


def shortened(network: Network) -> Network:
    """Remove the last stage from the network, in place, and return it with its new blueprint."""
    assert network.blueprint
    leave_out(network.module, LAST_STAGE)
    return replace(network, blueprint={**network.blueprint, "without": [*LAST_STAGE]})


def short_convnext(network: Network) -> ShortConvNeXt | None:
    """Tell which of these networks lies, shortened, under this one's embedding head, if any does."""
    backbone = (network.blueprint or {}).get("backbone", {})
    return SHORT_CONVNEXTS.get(backbone["name"]) if LAST_STAGE[0] in backbone.get("without", ()) else None
