"""A graph as ONNX, checked against onnxruntime before it is handed over."""

import json
import logging
import warnings

import numpy as np
import torch
from torch import Tensor, nn

from earsweep.alignment.orient import Orienter, Shrink
from earsweep.core.errors import EarsweepError, first_line, missing_extra
from earsweep.core.size import format_size, height_width
from earsweep.data.synthetic import draw_ear
from earsweep.encoder.folder import EncoderBundle
from earsweep.encoder.graph import EncoderGraph

log = logging.getLogger(__name__)

OPSET = 18
MIN_COSINE = 0.9999


class _Oriented(nn.Module):
    """The graph behind its orienter, since an ONNX model has no `Preprocessor` to mirror its input."""

    def __init__(self, graph: EncoderGraph, orienter: Orienter) -> None:
        super().__init__()
        self.encoder = graph  # torch.export reserves the name `graph`
        self.orienter = nn.Sequential(Shrink(graph.sizes[0]), orienter)

    def forward(self, *pixels: Tensor) -> Tensor:
        mirror = self.orienter(pixels[0])[:, None, None, None]
        return self.encoder(*(torch.where(mirror, each.float().flip(2), each.float()) for each in pixels))


def to_onnx(encoder: EncoderBundle) -> tuple[bytes, float]:
    """Return the serialised model, and the minimum cosine of its templates with torch's on synthetic ears."""
    align, orient = encoder.preprocessing.align, encoder.preprocessing.orient
    if align != "resize" or orient == "labels":
        log.warning("The graph takes pixels as `warp --align %s --orient %s` makes them.", align, orient)
    try:
        import onnxruntime
        import onnxscript  # noqa: F401 (torch's exporter needs it)
    except ModuleNotFoundError as error:
        raise missing_extra(str(error.name), "onnx") from error

    graph: nn.Module = encoder.graph
    sizes = encoder.graph.sizes
    if encoder.orienter and align == "resize":  # else it needs the unaligned image
        graph = _Oriented(encoder.graph, encoder.orienter).eval()
    names = ["pixels"] if len(sizes) == 1 else [f"pixels_{format_size(size)}" for size in sizes]
    drawn = [draw_ear(subject, 1) for subject in range(5)]
    ears = [np.stack([np.asarray(ear.resize(height_width(size)[::-1])) for ear in drawn]) for size in sizes]
    for pixels in ears:
        pixels[::2] = pixels[::2, :, ::-1]
    examples = tuple(torch.from_numpy(pixels[:3]) for pixels in ears)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.onnx.export(
                graph,
                examples,
                input_names=names,
                output_names=["template"],
                dynamic_shapes=(tuple({0: torch.export.Dim.DYNAMIC} for _ in names),),
                opset_version=OPSET,
                verbose=False,
            )
        assert program
        model = program.model_proto
        for node in model.graph.node:
            del node.metadata_props[:]  # stack traces, with this machine's paths
        for value in (*model.graph.input, *model.graph.output):
            value.type.tensor_type.shape.dim[0].dim_param = "batch"
        model.metadata_props.add(key="encoder", value=encoder.record["fingerprint"])
        if thresholds := encoder.record["thresholds"]:
            model.metadata_props.add(key="thresholds", value=json.dumps(thresholds))
        model.metadata_props.add(key="preprocessing", value=json.dumps(encoder.preprocessing.named))
        data = model.SerializeToString()
        session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
        (theirs,) = session.run(None, dict(zip(names, ears, strict=True)))
    except Exception as error:  # the exporter raises many kinds
        reason = first_line(error.__cause__ or error)
        raise EarsweepError(f"This model cannot be exported to ONNX ({reason}).") from error

    with torch.no_grad():
        ours = graph(*map(torch.from_numpy, ears))
    cosine = torch.cosine_similarity(ours, torch.from_numpy(theirs)).min().item()
    if not cosine >= MIN_COSINE:
        raise EarsweepError(
            f"onnxruntime's templates have a cosine of only {cosine:.5f} with ours, so nothing is written."
        )
    return data, cosine
