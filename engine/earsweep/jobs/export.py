"""`export`: an encoder or a checkpoint as ONNX."""

import logging
from typing import Any

from earsweep.alignment.orient import Orienter
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.encoder.folder import EncoderFolder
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


def _checkpoint_graph(settings: ExportSettings) -> tuple[EncoderGraph, Preprocessing, dict[str, Any]]:
    network = checkpoint_network(read_checkpoint(settings.encoder), settings.encoder)
    model, made = TracedNetwork(network), network.preprocessing or Preprocessing()
    whole = {"kind": "normed", "norm": "whole", "share": 1.0, "centred": False}
    head = CosineHead(model.layer("embedding"), whole, {})
    orienter = (
        Orienter.pretrained(False, made.axis) if (made.align, made.orient) == ("resize", "auto") else None
    )
    return EncoderGraph([Branch(model, [head])], orienter).eval(), made, {"encoder": network.fingerprint()}


def export(settings: ExportSettings, progress: Progress) -> ExportResult:
    if settings.out.suffix.lower() != ".onnx":
        raise EarsweepError(f"--out {settings.out}: expected a name that ends in .onnx.")
    require_absent(settings.out, settings.overwrite)
    if settings.encoder.is_file():
        graph, made, facts = _checkpoint_graph(settings)
    else:
        encoder = EncoderFolder(settings.encoder).load(settings.model)
        graph, made, record = encoder.graph, encoder.preprocessing, encoder.record
        facts = {"encoder": record["fingerprint"], "thresholds": record["thresholds"]}
    if made.align != "resize" or made.orient == "labels":
        log.warning(
            "The graph takes pixels as `warp --align %s --orient %s` makes them.", made.align, made.orient
        )
    data, cosine = to_onnx(graph, facts | {"preprocessing": made.named})
    settings.out.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(settings.out) as file:
        file.write(data)
    return ExportResult(settings.out, graph.sizes, len(data), cosine)
