"""Time `earsweep sweep` against a plain script, whole command against whole command, and compare figures.

The job is 28 layers of ResNet-18's last four blocks at 112 px, under the `channel` norm.
Prints JSON, and exits with 1 if the two disagree.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

from _timing import timed

from earsweep.data.synthetic import write_ears

LAYERS = [
    f"{block}.{part}"
    for block in ("layer3.0", "layer3.1", "layer4.0", "layer4.1")
    for part in ("conv1", "bn1", "act1", "conv2", "bn2", "add", "act2")
]
MAX_DIFFERENCE = 0.002


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="subject folders; default: 3,280 synthetic ears")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--random-weights", action="store_true")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        data, out = args.data or write_ears(Path(scratch, "ears"), 164, 20), Path(scratch, "run")
        job = [data, "--model", "resnet18.a1_in1k", "--size", 112, "--layers", ",".join(LAYERS)]
        job += ["--device", args.device, *["--random-weights"] * args.random_weights]
        rounds = []
        for _ in range(args.repeats):  # in turns, so that a slow spell of the machine hits both
            plain, theirs = timed(Path(__file__).with_name("_plain_sweep.py"), *job)
            sweep = ["-m", "earsweep", "sweep", *job, "--norms", "channel", "--orient", "none"]
            seconds, ours = timed(*sweep, "--out", out, "--overwrite", "--json")
            rounds.append({"plain": plain, "earsweep": seconds, "stages": ours["seconds"]})
        record = json.loads((out / "run.json").read_text())

    difference = max(
        abs(row[key] - theirs[row["layer"]][key]) for row in ours["rows"] for key in ("eer", "auc")
    )
    summary = {
        "speed_up": statistics.median(r["plain"] / r["earsweep"] for r in rounds),
        "product_share": statistics.median(r["stages"]["product"] / r["earsweep"] for r in rounds),
        "largest_difference": difference,
        "rounds": rounds,
    }
    print(
        json.dumps(
            summary | {key: record[key] for key in ("images", "backends", "hardware", "versions")}, indent=1
        )
    )
    sys.exit(difference > MAX_DIFFERENCE)


if __name__ == "__main__":
    main()
