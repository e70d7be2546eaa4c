"""An encoder that needs no fitting: a model's pooled output, or one row of a sweep."""

import logging
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from earsweep.alignment.orient import Orienter
from earsweep.core.errors import EarsweepError
from earsweep.core.norms import HANDCRAFTED
from earsweep.encoder.folder import EncoderBundle, EncoderFolder
from earsweep.encoder.graph import Branch, EncoderGraph
from earsweep.encoder.heads import CosineHead, EmbeddingHead
from earsweep.features.blueprints import uses_transformers
from earsweep.features.capture import TracedNetwork
from earsweep.features.layer import Layer, select_layers
from earsweep.features.models import load_network, model_source
from earsweep.features.network import Network, Preprocessing
from earsweep.settings.encoding import EmbedSettings, ExportSettings
from earsweep.store.fingerprint import fingerprint

log = logging.getLogger(__name__)

_CLASSIFIERS = ("fc", "classifier", "head", "heads")  # what torchvision and timm name theirs


class _TimmPooled(nn.Module):
    """A timm model up to its classifier."""

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone.forward_head(self.backbone.forward_features(images), pre_logits=True)


class _TransformersPooled(nn.Module):
    """A transformers model's pooler output. Without a pooler: its class token, or else its last layer."""

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone
        self._has_class_token = any(name.endswith("cls_token") for name, _ in backbone.named_parameters())

    def forward(self, images: Tensor, **arguments: Any) -> Tensor:
        output = self.backbone(images, **arguments)
        if (pooled := getattr(output, "pooler_output", None)) is not None:
            return pooled
        return output[0][:, 0] if self._has_class_token else output[0]


def _pooled_layer(network: Network, is_checkpoint: bool) -> tuple[TracedNetwork, Layer]:
    """Find the layer whose mean over positions is the model's pooled output."""
    module = network.module
    if is_checkpoint:
        model = TracedNetwork(network)
        return model, model.layer("embedding")
    if uses_transformers(network) or hasattr(module, "main_input_name"):
        model = TracedNetwork(replace(network, module=_TransformersPooled(module).eval()))
    elif hasattr(module, "forward_head"):
        model = TracedNetwork(replace(network, module=_TimmPooled(module).eval()))
    else:
        model = TracedNetwork(network)
        *before, last = (layer for layer in model.layers if layer.listed)
        classifies = before and last.kind == "Linear" and last.name.split(".")[0] in _CLASSIFIERS
        layer = before[-1] if classifies else last
        log.info("Templates are layer `%s` of %s. --layers names another.", layer.name, model.name)
        return model, layer
    return model, model.layer("output")


def _row_layer(model: TracedNetwork, names: tuple[str, ...]) -> Layer:
    layers = select_layers(model.layers, names, model.name)
    if len({layer.tensor for layer in layers}) > 1:
        cause = f"names {len(layers)} layers, and a template is one"
        raise EarsweepError(f"--layers {','.join(names)}: {cause}. Name one, or join several with `fit`.")
    return layers[0]


def model_encoder(name: Any, settings: EmbedSettings | ExportSettings) -> EncoderBundle:
    """Make the encoder of `--model`. A checkpoint keeps its own preprocessing and mirror sum."""
    if str(name).lower() in HANDCRAFTED:
        raise EarsweepError(f"--model {name}: no inner product gives its scores. Choose a network.")
    given = settings.size, settings.random_weights, settings.weights, settings.mean, settings.std
    network = load_network(name, *given)
    own = network.fingerprint()
    is_checkpoint = model_source(name) == "checkpoint"
    if settings.layers:
        model = TracedNetwork(network)
        layer, norm = _row_layer(model, settings.layers), (settings.norms or ("channel",))[0]
    else:
        model, layer = _pooled_layer(network, is_checkpoint)
        norm = "spatial-mean"
    mirror_sum = network.training.mirror_sum and not settings.layers
    head = (EmbeddingHead if mirror_sum else CosineHead).of(layer, norm, 1.0, centred=False)
    graph = EncoderGraph([Branch(model, [head], mirror_sum)]).eval()
    trained = network.preprocessing or Preprocessing()
    orienter = Orienter.pretrained(False, trained.axis, trained.margin) if trained.axis is not None else None
    if not is_checkpoint or settings.layers or settings.mean or settings.std:
        row = [layer.name, norm] if settings.layers else None
        inputs = network.size, network.mean, network.std, network.bgr
        own = fingerprint([own, type(network.module).__name__, *inputs, row])
    if network.random_weights:
        log.warning("%s runs on random weights: its templates say nothing about the trained model.", name)
    record = {
        "fingerprint": own,
        "values": head.width,
        "thresholds": {},
        "int8_scale": None,
        "trained_on": " ".join(network.training.images),
        "trained_set": None,
        "ear_crops": None,
        "card": {"parameters": layer.learnables},
    }
    return EncoderBundle(graph, trained, orienter, record)


def chosen_encoder(settings: EmbedSettings | ExportSettings) -> EncoderBundle:
    """Load the encoder folder that the settings name, or make the encoder of their model."""
    if settings.encoder is None:
        return model_encoder(settings.model[0], settings)
    if isinstance(settings, ExportSettings) and settings.encoder.is_file():
        return model_encoder(str(settings.encoder), settings)
    return EncoderFolder(settings.encoder).load(settings.model)
