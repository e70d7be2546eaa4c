"""`export`: an encoder or a checkpoint as ONNX."""

import logging
from pathlib import Path

from earsweep.alignment.orient import Orienter
from earsweep.core.progress import Progress
from earsweep.encoder.folder import Encoder, EncoderFolder
from earsweep.encoder.graph import Branch, EncoderGraph
from earsweep.encoder.heads import EmbeddingHead
from earsweep.encoder.onnx_export import to_onnx
from earsweep.features.capture import TracedNetwork
from earsweep.features.checkpoint import checkpoint_network, read_checkpoint
from earsweep.features.network import Preprocessing
from earsweep.jobs.results import ExportResult
from earsweep.settings.encoding import ExportSettings
from earsweep.store.atomic import atomic_write, claim_output

log = logging.getLogger(__name__)


def _checkpoint_encoder(path: Path) -> Encoder:
    """An encoder whose template is the checkpoint's embedding at unit length, with its mirror sum."""
    network = checkpoint_network(read_checkpoint(path), path)
    model = TracedNetwork(network)
    head = EmbeddingHead(model.layer("embedding"), {"kind": "embedding"}, {})
    graph = EncoderGraph([Branch(model, [head], network.training.mirror_sum)]).eval()
    preprocessing = network.preprocessing or Preprocessing()
    orients = preprocessing.align == "resize" and preprocessing.orient == "auto"
    orienter = Orienter.pretrained(False, preprocessing.axis, preprocessing.margin) if orients else None
    return Encoder(graph, preprocessing, orienter, {"fingerprint": network.fingerprint()})


def export(settings: ExportSettings, progress: Progress) -> ExportResult:
    """Write an encoder or a checkpoint as an ONNX model, after checking it against onnxruntime."""
    with claim_output(settings.out, settings.overwrite, ".onnx"):
        return _export(settings)


def _export(settings: ExportSettings) -> ExportResult:
    path = settings.encoder
    encoder = _checkpoint_encoder(path) if path.is_file() else EncoderFolder(path).load(settings.model)
    align, orient = encoder.preprocessing.align, encoder.preprocessing.orient
    if align != "resize" or orient == "labels":
        log.warning("The graph takes pixels as `warp --align %s --orient %s` makes them.", align, orient)
    metadata = {"encoder": encoder.record["fingerprint"]}
    if "thresholds" in encoder.record:
        metadata["thresholds"] = encoder.record["thresholds"]
    data, cosine = to_onnx(encoder, metadata | {"preprocessing": encoder.preprocessing.named})
    with atomic_write(settings.out) as file:
        file.write(data)
    return ExportResult(settings.out, encoder.graph.sizes, len(data), cosine)
