"""`layers`: what a model offers."""

from earsweep.core.errors import EarsweepError
from earsweep.core.norms import HANDCRAFTED
from earsweep.core.progress import Progress
from earsweep.features.handcrafted import Handcrafted
from earsweep.features.models import load_network, model_source
from earsweep.features.network import DEFAULT_SIZE, IMAGENET_MEAN, IMAGENET_STD
from earsweep.features.trace import trace
from earsweep.jobs.results import LayerInfo
from earsweep.settings.sweeping import LayersSettings


def layers(settings: LayersSettings, progress: Progress) -> list[LayerInfo]:
    """List the layers of a model that can be swept, in execution order."""
    if (name := str(settings.model).lower()) in HANDCRAFTED:
        if settings.weights:
            raise EarsweepError(f"{name} has no weights. Leave out --weights.")
        found = Handcrafted(name, settings.size or DEFAULT_SIZE).layers
    else:  # A timm model's layers follow from its name. A transformers model's depend on its checkpoint.
        skip_weights = settings.random_weights or model_source(settings.model) != "transformers"
        given = settings.size, skip_weights, settings.weights
        found = trace(load_network(settings.model, *given, IMAGENET_MEAN, IMAGENET_STD)).layers  # any will do
    return [
        LayerInfo(layer.name, layer.kind, layer.shape, layer.learnables, layer.channels, layer.depth)
        for layer in found
        if layer.listed
    ]
