"""How the default network, ConvNeXt-T, is fine-tuned: without its last stage, and with its first one frozen.

No encoder reads the last stage, and without it training is faster and no worse.
"""

from dataclasses import replace

from earsweep.features.network import Network
from earsweep.features.timm_models import leave_out

LAST_STAGE = ("stages.3.downsample.1", "stages.3.blocks", "head.norm")  # its first normalisation stays
FROZEN = ("backbone.stem", "backbone.stages.0")
LAST_BLOCK = "backbone.stages.2.blocks.8"
# After a long training, the blocks beyond these suit only the training people.
TUNED_LAYERS = tuple(f"backbone.stages.2.blocks.{name}" for name in ("4.mlp.act", "5.mlp.act", "6"))


def shortened(network: Network) -> Network:
    """Remove the last stage from the network, in place, and return it with its new blueprint."""
    assert network.blueprint
    leave_out(network.module, LAST_STAGE)
    return replace(network, blueprint={**network.blueprint, "without": [*LAST_STAGE]})


def is_shortened(network: Network) -> bool:
    """Tell whether this is such a network under an embedding head."""
    return LAST_STAGE[0] in (network.blueprint or {}).get("backbone", {}).get("without", ())
