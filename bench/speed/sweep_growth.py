"""How time and memory grow with the images, and how near `--dry-run` comes to each. Prints JSON lines.

Each job is a `sweep` of the first N images of DATA. Flags after `--` are passed on to it.
"""

import argparse
import json
import tempfile
from pathlib import Path

from _timing import timed

from earsweep.data.reading import read_samples
from earsweep.store.atomic import write_csv


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("counts", help="such as 1000,4000")
    parser.add_argument("flags", nargs="+")
    args = parser.parse_args()
    samples = read_samples(args.data)
    for count in map(int, args.counts.split(",")):
        with tempfile.TemporaryDirectory() as scratch:
            lines = zip(
                (file.absolute() for file in samples.files[:count]), samples.columns["subject"], strict=False
            )
            write_csv(manifest := Path(scratch, "set.csv"), ("path", "subject"), lines)
            job = ["-m", "earsweep", "sweep", manifest, *args.flags, "--json"]
            estimate = timed(*job, "--dry-run")[1]
            seconds, result = timed(*job, "--out", Path(scratch, "run"))
            peaks = json.loads(Path(scratch, "run", "run.json").read_text())["peak_memory"]
        peak = peaks.get("gpu", peaks["host"])
        ratios = {"time": estimate["seconds"]["total"] / seconds, "memory": estimate["memory_total"] / peak}
        stages = {"stages": result["seconds"], "estimated": estimate["seconds"]}
        print(
            json.dumps(
                {"images": result["images"], "seconds": seconds, "peak": peak, "estimate_over_real": ratios}
                | stages
            ),
            flush=True,
        )


if __name__ == "__main__":
    main()
