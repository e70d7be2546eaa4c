"""Time `embed --model` on a GPU against its bare network, under each decoder, on synthetic ears. Prints JSON.

The bare network is the same CUDA graph on pixels that are already there. `embed`'s rate is the difference
between two sets, which leaves out its start. Exits with 1 below 90% of the bare rate under every decoder.
"""

import argparse
import json
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

import earsweep
from earsweep.core import tuning
from earsweep.core.device import move_module, use_device
from earsweep.core.timing import best_seconds
from earsweep.data.synthetic import write_ears
from earsweep.encoder.from_model import chosen_encoder
from earsweep.encoder.runner import Runner
from earsweep.settings.encoding import ExportSettings

TARGET = 0.9
DISTINCT = 64  # images, of which the sets are copies


def bare_rate(model: dict, precision: str, batch: int) -> float:
    with use_device("cuda") as device:
        graph = move_module(chosen_encoder(ExportSettings.parse(model | {"out": "unused"})).graph, device)
        runner = Runner(graph, device, precision, batch, fixed=True)
        pixels = torch.zeros(8 * batch, model["size"], model["size"], 3, dtype=torch.uint8, device=device)
        return len(pixels) / best_seconds(lambda: runner.templates([pixels]), device, 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--images", type=int, default=131072)
    parser.add_argument("--batch", type=int, default=tuning.ENCODER_BATCH.gpu)
    args = parser.parse_args()
    model = {"model": args.model, "size": args.size, "random_weights": True}
    decoders = ["pillow"] + ["dali"] * bool(find_spec("nvidia") and find_spec("nvidia.dali"))
    found = {}
    with tempfile.TemporaryDirectory() as scratch:
        ears, data = write_ears(Path(scratch, "ears"), DISTINCT // 8, 8), Path(scratch, "data")
        copies = max(2, args.images // DISTINCT)
        data.mkdir()
        for copy in range(copies):
            (data / str(copy)).symlink_to(ears)
        job = {**model, "out": Path(scratch, "t.npz"), "overwrite": True, "dtype": "fp32"}
        exact = np.load(earsweep.embed(ears, device="cpu", **job).out)["templates"]
        job |= {"device": "cuda", "batch": args.batch, "subject_pattern": r"^(\d+)/"}
        few = [f"subject={copy}" for copy in range(max(1, copies // 8))]
        for decoder in decoders:
            # The first run starts the libraries and the readers.
            _, small, large = (
                earsweep.embed(data, decoder=decoder, where=w, **job) for w in (few, few, None)
            )
            rate = (large.images - small.images) / (large.seconds["total"] - small.seconds["total"])
            cosines = (np.load(large.out)["templates"].reshape(copies, *exact.shape) * exact).sum(2)
            bare = bare_rate(model, large.precision.partition(",")[0], args.batch)
            found[decoder] = {"images_per_second": rate, "share": rate / bare, "precision": large.precision}
            found[decoder]["least_cosine"] = float(cosines.min())
    print(json.dumps(found, indent=1))
    sys.exit(max(each["share"] for each in found.values()) < TARGET)


if __name__ == "__main__":
    main()
