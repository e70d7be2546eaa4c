"""`export`: an encoder or a model as ONNX."""

import logging

from earsweep.core.progress import Progress
from earsweep.encoder.from_model import chosen_encoder
from earsweep.encoder.onnx_export import to_onnx
from earsweep.jobs.results import ExportResult
from earsweep.settings.encoding import ExportSettings
from earsweep.store.atomic import atomic_write, claim_output

log = logging.getLogger(__name__)


def export(settings: ExportSettings, progress: Progress) -> ExportResult:
    """Write an encoder or a model as an ONNX model, after checking it against onnxruntime."""
    with claim_output(settings.out, settings.overwrite, ".onnx"):
        return _export(settings)


def _export(settings: ExportSettings) -> ExportResult:
    encoder = chosen_encoder(settings)
    align, orient = encoder.preprocessing.align, encoder.preprocessing.orient
    if align != "resize" or orient == "labels":
        log.warning("The graph takes pixels as `warp --align %s --orient %s` makes them.", align, orient)
    metadata = {"encoder": encoder.record["fingerprint"]}
    if encoder.record["thresholds"]:
        metadata["thresholds"] = encoder.record["thresholds"]
    data, cosine = to_onnx(encoder, metadata | {"preprocessing": encoder.preprocessing.named})
    with atomic_write(settings.out) as file:
        file.write(data)
    return ExportResult(settings.out, encoder.graph.sizes, len(data), cosine)
