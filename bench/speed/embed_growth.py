"""How `embed` into Parquet shards grows with the set, and whether it survives being killed. Prints JSON.

The large set is DATA several times over, as symbolic links. Memory is the peak of the command and its readers
together. Exits with 1 if it grows by more than 300 MB, or if a killed command ends with other bytes.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

JOB = ("--model", "test_resnet", "--random-weights", "--size", "32", "--batch", "256")


def embed(data: Path, out: Path, *flags: str, limit: float = float("inf")) -> dict[str, float]:
    """Run the command, and kill it after `limit` seconds."""
    command = [sys.executable, "-m", "earsweep", "embed", data, *JOB, "--shard-rows", "10000"]
    command += ["--out", out, "--json", *flags]
    start, peak = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as job:
        while job.poll() is None and time.perf_counter() - start < limit:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in (job, *job.children())))
            time.sleep(0.1)
        if job.poll() is None:
            job.kill()
            return {}
        result = json.load(job.stdout)
    seconds = time.perf_counter() - start
    return {"images": result["images"], "reused": result["images_reused"], "seconds": seconds, "peak": peak}


def link(data: Path, folder: Path, copies: range) -> Path:
    folder.mkdir(exist_ok=True)
    for copy in copies:
        for number, subject in enumerate(sorted(filter(Path.is_dir, data.iterdir()))):
            (folder / f"{number}-{copy}").symlink_to(subject.resolve())
    return folder


def killed(data: Path, out: Path, seconds: float, *flags: str) -> int:
    """Kill the command at random moments until it finishes. Return how often."""
    moments, kills = random.Random(0), 0
    while not embed(data, out, *flags, limit=moments.uniform(0.3, 0.8 + kills / 10) * seconds):
        kills += 1
    return kills


def contents(folder: Path) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="one folder per subject")
    parser.add_argument("--times", type=int, default=10)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data = link(args.data, Path(scratch, "set"), range(1))
        one, two, many, stopped = (Path(scratch, f"{name}.parquet") for name in ("1", "2", "many", "stopped"))
        runs = [embed(data, one)]
        kills = [killed(data, stopped, runs[0]["seconds"])]
        same = [contents(stopped) == contents(one)]
        runs.append(embed(link(args.data, data, range(1, 2)), two))
        kills.append(killed(data, stopped, runs[0]["seconds"], "--update"))
        same.append(contents(stopped) == contents(two))
        runs.append(embed(link(args.data, data, range(2, args.times)), many))
    growth = runs[-1]["peak"] - runs[0]["peak"]
    print(json.dumps({"runs": runs, "memory_growth": growth, "kills": kills, "same_bytes": same}, indent=1))
    sys.exit(growth > 3e8 or not all(same))


if __name__ == "__main__":
    main()
