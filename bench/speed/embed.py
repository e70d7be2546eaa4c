"""Time `embed` against its bare networks, and check ONNX, int8 and FAISS on DATA. Prints JSON.

The bare networks are the same modules up to the same layers, on ready pixels, at their best batch size.
"""

import argparse
import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import faiss
import numpy as np
import onnxruntime
import torch

import earsweep
from earsweep.core.progress import Progress
from earsweep.core.size import height_width
from earsweep.core.timing import best_seconds
from earsweep.data.reading import read_samples
from earsweep.data.samples import evenly_spaced
from earsweep.encoder.folder import EncoderFolder
from earsweep.features.truncated import TruncatedModel
from earsweep.imaging.pixels import Reader

CPU = torch.device("cpu")
SAMPLE = 128


class Reached(Exception):
    pass


def bare_seconds(truncated: TruncatedModel) -> float:
    """Per image."""

    def stop(*_: object) -> None:
        raise Reached

    def run(batch: int) -> None:
        for part in images.split(batch):
            with suppress(Reached):
                module(part)

    size, deepest = truncated.model.size, max(truncated.layers, key=lambda layer: layer.tensor)
    images = torch.randn(SAMPLE, 3, *height_width(size)).contiguous(memory_format=torch.channels_last)
    module = truncated.model.network.module
    site = module.get_submodule(truncated.model.trace.locations[deepest.name].point.path)
    with site.register_forward_hook(stop), torch.inference_mode():
        return min(best_seconds(lambda batch=batch: run(batch), CPU) for batch in (8, 32)) / SAMPLE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("encoder", type=Path)
    args = parser.parse_args()
    encoder = EncoderFolder(args.encoder).load()
    bare = sum(branch.views * bare_seconds(branch.truncated) for branch in encoder.graph.branches)
    if encoder.orienter:
        bare += 2 * bare_seconds(encoder.orienter.truncated)  # the image and its mirror image

    with tempfile.TemporaryDirectory() as scratch:
        job = {"encoder": args.encoder, "device": "cpu"}
        half, small = (
            earsweep.embed(args.data, out=Path(scratch, f"{t}.npz"), dtype=t, **job) for t in ("fp16", "int8")
        )
        aucs = {name: earsweep.evaluate(result.out).auc for name, result in (("fp16", half), ("int8", small))}
        saved = np.load(half.out)
        templates, paths = saved["templates"].astype(np.float32), saved["paths"]

        index = faiss.IndexFlatIP(templates.shape[1])
        index.add(templates)
        ours = [
            [each.path for each in found.candidates] for found in earsweep.match(half.out, half.out, top=5)
        ]
        same = float((paths[index.search(templates, 5)[1]] == ours).all(1).mean())

        session = onnxruntime.InferenceSession(earsweep.export(args.encoder, out=Path(scratch, "e.onnx")).out)
        rows = evenly_spaced(len(paths), 512)
        reader = Reader("pillow", CPU, True, Progress())
        pixels = reader.decode(read_samples(args.data).take(rows), encoder.graph.sizes[0]).values
        theirs = np.concatenate([session.run(None, {"pixels": part.numpy()})[0] for part in pixels.split(8)])
        cosine = torch.cosine_similarity(torch.tensor(theirs), torch.tensor(templates[rows])).min().item()

    rate = half.images / half.seconds["total"]
    speeds = {"embed": rate, "bare_networks": 1 / bare, "share": rate * bare, "stages": half.seconds}
    print(
        json.dumps(
            {"images_per_second": speeds, "auc": aucs, "faiss_same_top_5": same, "least_onnx_cosine": cosine},
            indent=1,
        )
    )
    sys.exit(rate * bare < 0.85 or aucs["fp16"] - aucs["int8"] > 0.002 or cosine < 0.9999)


if __name__ == "__main__":
    main()
