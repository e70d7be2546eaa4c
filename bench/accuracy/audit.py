"""Plant duplicates and wrong labels in a copy of a set, and count those that `audit` lists first.

DATA is left as it is: the copies, a manifest and the audit go into FOLDER. Prints JSON.
"""

import argparse
import csv
import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

import earsweep
from earsweep.data.reading import read_samples

# Each copy gets one of these changes, and is then saved as a JPEG of quality 80.
CHANGES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "saved again": lambda image: image,
    "shrunk": lambda image: ImageOps.scale(image, 0.6),
    "brightened": lambda image: ImageEnhance.Brightness(image).enhance(1.2),
    "cropped": lambda image: image.crop(
        (0.06 * image.width, 0.02 * image.height, image.width, 0.95 * image.height)
    ),
    "mirrored": ImageOps.mirror,
}


def read(file: Path) -> list[dict[str, str]]:
    with file.open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--planted", type=int, default=50)
    parser.add_argument("--first", type=int, default=150)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    samples, random = read_samples(given.data), np.random.default_rng(given.seed)
    paths, subjects = [str(file.absolute()) for file in samples.files], list(samples.columns["subject"])
    copied, relabelled = random.permutation(len(paths))[: 2 * given.planted].reshape(2, -1)
    names = sorted(set(subjects))

    def another(subject: str) -> str:
        return str(random.choice([name for name in names if name != subject]))

    given.folder.mkdir(parents=True, exist_ok=True)
    copies = {}
    for number, row in enumerate(copied):
        change = list(CHANGES)[number % len(CHANGES)]
        CHANGES[change](Image.open(paths[row]).convert("RGB")).save(
            given.folder / f"copy-{number}.jpg", quality=80
        )
        paths.append(f"copy-{number}.jpg")
        subjects.append(another(subjects[row]) if number % 2 else subjects[row])
        copies[paths[row], paths[-1]] = change
    for row in relabelled:
        subjects[row] = another(subjects[row])
    with (given.folder / "planted.csv").open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows([("path", "subject"), *zip(paths, subjects, strict=True)])

    result = earsweep.audit(given.folder / "planted.csv", out=given.folder / "audit", overwrite=True)
    pairs = {
        (line["path_a"], line["path_b"]): line for line in read(result.out / "duplicates.csv")[: given.first]
    }
    suspects = {line["path"]: line for line in read(result.out / "mislabelled.csv")[: given.first]}
    hits = {"duplicates": [*filter(None, map(pairs.get, copies))]}
    hits["wrong labels"] = [suspects[paths[row]] for row in relabelled if paths[row] in suspects]
    found: dict = {
        name: {"listed": len(lines), "probable": sum(line["probable"] == "True" for line in lines)}
        for name, lines in hits.items()
    }
    found["missed copies"] = [change for pair, change in copies.items() if pair not in pairs]
    print(json.dumps(found | {"counts": result.counts}, indent=1))


if __name__ == "__main__":
    main()
