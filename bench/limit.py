"""Time a full sweep against its limit: the bare forward pass plus the bare symmetric products.

The job is every layer of ResNet-18 at 112 px under `channel`, centred: as the images lie, then oriented,
then oriented and screened. Each is timed as a whole command. Prints one JSON line per round, then the
medians, and exits with 1 if screening misses its aims.
"""

import argparse
import json
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from compare import timed

from earsweep.core.memory import keep_freed_memory
from earsweep.core.timing import Stopwatch

BATCH = 32
MIN_SPEED_UP, MAX_EER_LOST = 2, 0.002  # of screening


@torch.inference_mode()
def bare_seconds(images: int, widths: Sequence[int]) -> dict[str, float]:
    """All of the work is run, on inputs that are ready and with its results thrown away."""
    model = timm.create_model("resnet18").eval().to(memory_format=torch.channels_last)
    batch = torch.randn(BATCH, 3, 112, 112).contiguous(memory_format=torch.channels_last)
    three_stages = torch.nn.Sequential(*list(model.children())[:7])
    values = np.random.default_rng(0).random(images * max(widths), np.float32)
    scores, watch = np.ones((images, images), np.float32), Stopwatch(torch.device("cpu"))
    model(batch)
    for stage, network, count in (("forward", model, images), ("orientation", three_stages, 2 * images)):
        with watch.stage(stage):
            for start in range(0, count, BATCH):
                network(batch[: count - start])
    with watch.stage("products"):
        for width in widths:
            templates = values[: images * width].reshape(images, width)
            np.matmul(templates, templates.T, scores)
    return {stage: seconds for stage, seconds in watch.seconds().items() if stage != "total"}


def one_round(data: Path) -> dict[str, Any]:
    job = ["-m", "earsweep", "sweep", data, "--model", "resnet18.a1_in1k", "--size", 112]
    job += ["--norms", "channel", "--centre", "--device", "cpu", "--json"]
    with tempfile.TemporaryDirectory() as scratch:
        plain, unoriented = timed(*job, "--orient", "none", "--out", Path(scratch, "plain"))
        bare = bare_seconds(unoriented["images"], [row["values"] for row in unoriented["rows"]])
        seconds, full = timed(*job, "--orient", "auto", "--out", Path(scratch, "full"))
        quick, screened = timed(*job, "--orient", "auto", "--screen", "--out", Path(scratch, "screened"))
    best, winner = (
        min((row for row in run["rows"] if row["exact"]), key=lambda row: row["eer"])
        for run in (full, screened)
    )
    return {
        "bare": bare,
        "unoriented": {"seconds": plain, "stages": unoriented["seconds"]},
        "oriented": {"seconds": seconds, "stages": full["seconds"], "best": best["layer"]},
        "screened": {"seconds": quick, "stages": screened["seconds"], "best": winner["layer"]},
        "figures": {
            "unoriented_over_bare": plain / (bare["forward"] + bare["products"]),
            "oriented_over_bare": seconds / sum(bare.values()),
            "oriented_over_bare_of_one_pass": seconds / (bare["forward"] + bare["products"]),
            "speed_up": seconds / quick,
            "eer_lost": winner["eer"] - best["eer"],
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    keep_freed_memory()  # as the command does, or the bare forward pass would be slower than it has to be
    rounds = []
    for _ in range(args.repeats):
        print(json.dumps(found := one_round(args.data)), flush=True)
        rounds.append(found["figures"])
    medians = {name: statistics.median(one[name] for one in rounds) for name in rounds[0]}
    print(json.dumps(medians))
    sys.exit(medians["speed_up"] < MIN_SPEED_UP or medians["eer_lost"] > MAX_EER_LOST)


if __name__ == "__main__":
    main()
