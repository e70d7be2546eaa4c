"""Measure the serial Python that `embed` spends on each image, which caps its rate on any GPU. Prints JSON.

py-spy samples the main process while one of its threads holds the GIL. The difference between a large and a
small set leaves out the start. Exits with 1 above the target.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import median

RATE = 100  # samples per second
TARGET = 50  # microseconds per image
JOB = ("--model", "test_resnet", "--random-weights", "--size", "32", "--batch", "256")


def profile(data: Path, decoder: str) -> tuple[int, float, float]:
    """Return the number of images, the seconds with the GIL, and those of them outside imports."""
    with tempfile.TemporaryDirectory() as scratch:
        samples = Path(scratch, "samples.txt")
        spy = [Path(sys.executable).with_name("py-spy"), "record", "--gil"]
        spy += ["-r", RATE, "-f", "raw", "-o", samples]
        job = [sys.executable, "-m", "earsweep", "embed", data, *JOB, "--decoder", decoder, "--json"]
        command = [*spy, "--", *job, "--out", Path(scratch, "templates.npz")]
        printed = subprocess.run([*map(str, command)], capture_output=True, text=True).stdout
        images = json.JSONDecoder().raw_decode(printed[printed.index("{") :])[0]["images"]
        counts: Counter[bool] = Counter()
        for stack, _, count in (line.rpartition(" ") for line in samples.read_text().splitlines()):
            counts["_find_and_load" in stack] += int(count)
    return images, counts.total() / RATE, counts[False] / RATE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("large", type=Path)
    parser.add_argument("small", type=Path)
    parser.add_argument("--decoder", default="dali")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    whole, steady = [], []
    profile(args.small, args.decoder)  # so that the libraries' files are in the page cache
    for _ in range(args.repeats):
        large, small = (profile(data, args.decoder) for data in (args.large, args.small))
        whole.append(round(1e6 * (large[1] - small[1]) / (large[0] - small[0]), 1))
        steady.append(round(1e6 * (large[2] - small[2]) / (large[0] - small[0]), 1))
    # Imports take seconds and vary by more than the images' share, so the second figure is steadier.
    found = {"us_per_image": median(whole), "runs": whole, "runs_without_imports": steady}
    print(json.dumps(found, indent=1))
    sys.exit(median(whole) > TARGET)


if __name__ == "__main__":
    main()
