"""Time a full sweep against its limit: the bare forward pass plus the bare symmetric products. Prints JSON.

The job is every layer of ResNet-18 at 112 px under `channel`, oriented and centred; then with --screen.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from compare import timed

from earsweep.core.timing import best_seconds

CPU = torch.device("cpu")
WIDTH = 16_384  # of the timed product; its time grows with the width


@torch.inference_mode()
def bare_seconds(images: int, values: int) -> dict[str, float]:
    model = timm.create_model("resnet18").eval().to(memory_format=torch.channels_last)
    batch = torch.randn(32, 3, 112, 112).contiguous(memory_format=torch.channels_last)
    third = torch.nn.Sequential(*list(model.children())[:7])
    templates = np.random.default_rng(0).random((images, WIDTH), np.float32)
    return {
        "forward": best_seconds(lambda: [model(batch) for _ in range(8)], CPU) / 256 * images,
        "orientation": 2 * best_seconds(lambda: [third(batch) for _ in range(8)], CPU) / 256 * images,
        "products": best_seconds(lambda: templates @ templates.T, CPU, 3) / WIDTH * values,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    job = ["-m", "earsweep", "sweep", parser.parse_args().data, "--model", "resnet18.a1_in1k", "--size", 112]
    job += ["--norms", "channel", "--orient", "auto", "--centre", "--device", "cpu", "--json"]
    with tempfile.TemporaryDirectory() as scratch:
        seconds, full = timed(*job, "--out", Path(scratch, "full"))
        bare = bare_seconds(full["images"], sum(row["values"] for row in full["rows"]))
        quick, screened = timed(*job, "--screen", "--out", Path(scratch, "screened"))
    best, winner = (
        min((row for row in run["rows"] if row["exact"]), key=lambda row: row["eer"])
        for run in (full, screened)
    )
    summary = {
        "full": {"seconds": seconds, "stages": full["seconds"], "best": [best["layer"], best["eer"]]},
        "bare": bare,
        "over_bare": seconds / sum(bare.values()),
        "screened": {
            "seconds": quick,
            "stages": screened["seconds"],
            "winner": [winner["layer"], winner["eer"]],
        },
        "speed_up": seconds / quick,
    }
    print(json.dumps(summary, indent=1))
    sys.exit(summary["over_bare"] > 1.3 or seconds < 2 * quick or winner["eer"] > best["eer"] + 0.002)


if __name__ == "__main__":
    main()
