"""Time `evaluate` on ten million scores against what pyarrow.csv and numpy.sort need for the same files.

Each form is timed inside a process and as a whole command, with 1% and with 50% genuine scores. Prints one
JSON line for each, and exits with 1 if one takes over 3 times the baseline, or over 1 GB of memory.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

MAX_RATIO = 3
MAX_BYTES = 10**9
FORMS = ("lists", "csv", "bob")
PEOPLE = 1000

# Each script prints its own time and its peak memory last. Linux's ru_maxrss would include this process's.
REPORT = """
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(time.perf_counter() - start, int(peak.split()[1]) * 1024)
"""
BASELINE = """
import sys, time
import numpy, pyarrow.csv
start = time.perf_counter()
options = pyarrow.csv.ReadOptions(autogenerate_column_names=len(sys.argv) > 2)
for file in sys.argv[1:]:
    numpy.sort(pyarrow.csv.read_csv(file, options).columns[-1].to_numpy())
"""
OURS = """
import sys, time
import numpy, pyarrow.csv
import earsweep.cli.app, earsweep.jobs.evaluate
start = time.perf_counter()
files = sys.argv[1:]
given = ["--genuine", files[0], "--impostor", files[1]] if files[1:] else files
sys.argv[1:] = ["evaluate", "--json", *given]
try:
    earsweep.cli.app.main()
except SystemExit as stop:
    assert not stop.code
"""


def write(folder: Path, form: str, count: int, share: float) -> list[Path]:
    random = np.random.default_rng(0)
    genuine = random.random(count) < share
    scores = random.normal(2.0 * genuine).astype(np.float32)
    tables = {"scores.csv": {"genuine": genuine.astype(np.int8), "score": scores}}
    if form == "lists":
        tables = {"genuine.txt": {"score": scores[genuine]}, "impostor.txt": {"score": scores[~genuine]}}
    elif form == "bob":
        probe = random.integers(0, PEOPLE, count)
        reference = (probe + random.integers(1, PEOPLE, count) * ~genuine) % PEOPLE
        columns = {}
        for side, people in (("probe", probe), ("bio_ref", reference)):
            for name, pattern in (("subject_id", "s{:03}"), ("template_id", "s{:03}/1.jpg")):
                columns[f"{side}_{name}"] = pa.array(map(pattern.format, range(PEOPLE))).take(people)
        tables = {"scores.csv": columns | {"score": scores}}
    options = pa.csv.WriteOptions(include_header=form != "lists", quoting_style="none")
    for name, columns in tables.items():
        pa.csv.write_csv(pa.table(columns), folder / name, options)
    return [folder / name for name in tables]


def run(script: str, files: list[Path]) -> tuple[float, float, float]:
    """Return the seconds inside the process, those of the whole command, and its peak memory."""
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", script + REPORT, *files], stdout=subprocess.PIPE, check=True)
    inside, peak = map(float, done.stdout.split()[-2:])
    return inside, time.perf_counter() - start, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scores", type=int, default=10**7)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--shares", nargs="+", type=float, default=(0.01, 0.5))
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    missed = False
    for form in args.forms:
        for share in args.shares:
            with tempfile.TemporaryDirectory() as scratch:
                files = write(Path(scratch), form, args.scores, share)
                rounds = np.array([[run(BASELINE, files), run(OURS, files)] for _ in range(args.repeats)])
            baseline, ours = np.median(rounds[..., :2], 0)
            peak = int(rounds[:, 1, 2].max())
            line = {"form": form, "genuine_share": share, "peak_bytes": peak}
            for name, seconds in (("baseline", baseline), ("earsweep", ours), ("ratio", ours / baseline)):
                line[name] = dict(zip(("in_process", "command"), seconds.round(2).tolist(), strict=True))
            print(json.dumps(line), flush=True)
            missed |= bool((ours > MAX_RATIO * baseline).any()) or peak > MAX_BYTES
    sys.exit(missed)


if __name__ == "__main__":
    main()
