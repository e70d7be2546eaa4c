"""`export`: an encoder or a model as ONNX."""

from earsweep.core.progress import Progress
from earsweep.encoder.from_model import chosen_encoder
from earsweep.encoder.onnx_export import to_onnx
from earsweep.jobs.results import ExportResult
from earsweep.settings.encoding import ExportSettings
from earsweep.store.atomic import atomic_write, claim_output


def export(settings: ExportSettings, progress: Progress) -> ExportResult:
    """Write an encoder or a model as an ONNX model, after checking it against onnxruntime."""
    with claim_output(settings.out, settings.overwrite, ".onnx"):
        encoder = chosen_encoder(settings)
        data, cosine = to_onnx(encoder)
        with atomic_write(settings.out) as file:
            file.write(data)
    return ExportResult(settings.out, encoder.graph.sizes, len(data), cosine)
