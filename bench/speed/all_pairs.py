"""Time `sweep` on synthetic templates of UERC 2026's size, against NumPy's products of the same pairs.

Subjects differ in size, and the scores overlap about as those of real ears do, so few are easy to count.
Prints JSON.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
from _timing import timed

VALUES = 512
TILE = 4096


def write_templates(file: Path, images: int, subjects: int) -> np.ndarray:
    random = np.random.default_rng(0)
    sizes = random.uniform(0.2, 1.8, subjects)
    labels = np.sort(random.choice(subjects, images, p=sizes / sizes.sum()))
    values = random.standard_normal((images, VALUES), np.float32)
    values += 0.33 * random.standard_normal((subjects, VALUES), np.float32)[labels]
    values /= np.linalg.norm(values, axis=1, keepdims=True)
    np.savez(file, templates=values, subjects=labels)
    return values


def product_seconds(values: np.ndarray) -> float:
    """Time the upper triangle's products, into one tile that is reused."""
    out = np.ones((TILE, TILE), np.float32)
    start = time.perf_counter()
    for top in range(0, len(values), TILE):
        for left in range(top, len(values), TILE):
            a, b = values[top : top + TILE], values[left : left + TILE]
            np.matmul(a, b.T, out[: len(a), : len(b)])
    return time.perf_counter() - start


def sweep(file: Path, out: Path, *flags: str) -> dict[str, object]:
    seconds, result = timed("-m", "earsweep", "sweep", file, "--out", out, "--overwrite", "--json", *flags)
    peak = json.loads((out / "run.json").read_text())["peak_memory"]
    return {"seconds": seconds, "stages": result["seconds"], "peak_memory": peak, "row": result["rows"][0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=248_655)
    parser.add_argument("--subjects", type=int, default=1310)
    parser.add_argument("--memory", default="6GB")
    parser.add_argument("--workers", help="Sweep again on this many, and compare the counts.")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    file = given.folder / "templates.npz"
    found: dict = {"numpy_seconds": product_seconds(write_templates(file, given.images, given.subjects))}
    found["one"] = sweep(file, given.folder / "one", "--memory", given.memory)
    found["ratio"] = found["one"]["seconds"] / found["numpy_seconds"]
    if given.workers:
        found["several"] = sweep(
            file, given.folder / "several", "--memory", given.memory, "--workers", given.workers
        )
        one, several = (np.load(given.folder / name / "rows/00000.npz") for name in ("one", "several"))
        found["equal"] = {key: np.array_equal(one[key], several[key]) for key in one if key != "row"}
    print(json.dumps(found, indent=1))


if __name__ == "__main__":
    main()
