"""Time `match` against FAISS's flat index on the same files, as whole commands. Prints JSON.

Exits with 1 if it takes over 1.2 times as long, needs more memory, or finds other entries.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from earsweep.store.templates import TemplateFile, write_templates

MAX_RATIO = 1.2
TOP = 5

# Linux's ru_maxrss would include this process's memory.
REPORT = """
print(int(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]) * 1024)
"""
FAISS = f"""
import faiss, numpy
gallery, probes = numpy.load("gallery.npz"), numpy.load("probes.npz")["templates"].astype("f4")
index = faiss.IndexFlatIP(probes.shape[1])
templates = gallery["templates"]
for start in range(0, len(templates), 2**16):  # in parts, which spares it a whole copy in fp32
    index.add(templates[start : start + 2**16].astype("f4"))
del templates
numpy.save("faiss.npy", gallery["paths"][index.search(probes, {TOP})[1]])
"""
OURS = f"""
import sys, earsweep.cli.app
sys.argv[1:1] = "match gallery.npz probes.npz --top {TOP} --out ours.csv --overwrite --device".split()
try:
    earsweep.cli.app.main()
except SystemExit as stop:
    assert not stop.code
"""


def write(path: Path, count: int, values: int, seed: int) -> None:
    templates = np.random.default_rng(seed).standard_normal((count, values), np.float32)
    templates /= np.linalg.norm(templates, axis=1, keepdims=True)
    subjects = [f"{number:07d}" for number in range(count)]
    paths = [f"{subject}/1.jpg" for subject in subjects]
    about = {"thresholds": {"1e-3": 3.09 / values**0.5}}
    write_templates(path, TemplateFile(templates.astype(np.float16), paths, subjects, "encoder", about))


def run(script: str, folder: Path, device: str) -> tuple[float, int]:
    start = time.perf_counter()
    command = [sys.executable, "-c", script + REPORT, device]
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True)
    return time.perf_counter() - start, int(done.stdout.split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gallery", type=int, default=10**6)
    parser.add_argument("--probes", type=int, default=1000)
    parser.add_argument("--values", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write(folder / "gallery.npz", args.gallery, args.values, 0)
        write(folder / "probes.npz", args.probes, args.values, 1)
        rounds = [[run(script, folder, args.device) for script in (FAISS, OURS)] for _ in range(args.repeats)]
        with (folder / "ours.csv").open(newline="") as file:
            found = [line["path"] for line in csv.DictReader(file)]
        same = float(np.mean(np.load(folder / "faiss.npy").ravel() == found))
    theirs, ours = np.median(rounds, 0)
    rows = {"faiss": theirs, "earsweep": ours, "ratio": ours / theirs}
    figures = {name: {"seconds": row[0], "peak_bytes": row[1]} for name, row in rows.items()}
    print(json.dumps(figures | {"same_entries": same}, indent=1))
    sys.exit(bool(ours[0] > MAX_RATIO * theirs[0] or ours[1] > theirs[1] or same < 0.999))


if __name__ == "__main__":
    main()
