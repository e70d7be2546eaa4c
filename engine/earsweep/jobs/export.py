"""`export`: an encoder or a checkpoint as ONNX."""

import logging
from pathlib import Path

from earsweep.alignment.orient import Orienter
from earsweep.core.progress import Progress
from earsweep.encoder.folder import Encoder, EncoderFolder
from earsweep.encoder.graph import Branch, EncoderGraph
from earsweep.encoder.heads import CosineHead
from earsweep.encoder.onnx_export import to_onnx
from earsweep.features.capture import TracedNetwork
from earsweep.features.checkpoint import checkpoint_network, read_checkpoint
from earsweep.features.network import Preprocessing
from earsweep.jobs.results import ExportResult
from earsweep.settings.encoding import ExportSettings
from earsweep.store.atomic import atomic_write, require_absent

log = logging.getLogger(__name__)


def _checkpoint_encoder(path: Path) -> Encoder:
    """An encoder whose template is the checkpoint's embedding at unit length."""
    network = checkpoint_network(read_checkpoint(path), path)
    model, made = TracedNetwork(network), network.preprocessing or Preprocessing()
    whole = {"kind": "normed", "norm": "whole", "share": 1.0, "centred": False}
    graph = EncoderGraph([Branch(model, [CosineHead(model.layer("embedding"), whole, {})])]).eval()
    orienter = (
        Orienter.pretrained(False, made.axis) if (made.align, made.orient) == ("resize", "auto") else None
    )
    return Encoder(graph, made, orienter, {"fingerprint": network.fingerprint()})


def export(settings: ExportSettings, progress: Progress) -> ExportResult:
    require_absent(settings.out, settings.overwrite, ".onnx")
    path = settings.encoder
    encoder = _checkpoint_encoder(path) if path.is_file() else EncoderFolder(path).load(settings.model)
    made, record = encoder.preprocessing, encoder.record
    if made.align != "resize" or made.orient == "labels":
        log.warning(
            "The graph takes pixels as `warp --align %s --orient %s` makes them.", made.align, made.orient
        )
    thresholds = {"thresholds": record["thresholds"]} if "thresholds" in record else {}
    data, cosine = to_onnx(
        encoder, {"encoder": record["fingerprint"], **thresholds, "preprocessing": made.named}
    )
    with atomic_write(settings.out) as file:
        file.write(data)
    return ExportResult(settings.out, encoder.graph.sizes, len(data), cosine)
