"""How well `locate` finds the ears of EarsDetectionPose's validation set, and the eyes of the London Set.

    python bench/accuracy/locate.py EarsDetectionPose/valid LONDON/neutral_front OUT

The London people are those whom the heads never saw. Each is shown as photographed, and then scaled, turned
and put on another background: a part of a validation photograph's lower edge, or blurred noise.
"""

import argparse
import csv
import sys
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import earsweep

sys.path.append(str(Path(__file__).parents[2] / "tools" / "locator"))
from labels import iris_radius, london_files, london_points

VARIANTS = 3
TOLERANCE = 0.03  # of the distance between the eyes


def located(folder: Path, find: str, out: Path) -> dict[str, list[dict[str, str]]]:
    """Run `locate` without labels, so that every person counts, and return its lines by file name."""
    out.mkdir(parents=True, exist_ok=True)
    listing = out / f"{find}.csv"
    listing.write_text("\n".join(["path", *map(str, sorted(folder.resolve().glob("*.jpg")))]))
    lines = defaultdict(list)
    with earsweep.locate(listing, find=find, out=out / find).manifest.open() as file:
        for line in csv.DictReader(file):
            lines[Path(line["path"]).name].append(line)
    return lines


def measure_ears(folder: Path, out: Path) -> None:
    found = located(folder / "images", "ears", out)
    hits, on_ears, ious = [], [], []
    for file in sorted((folder / "images").glob("*.jpg")):
        text = (folder / "labels" / f"{file.stem}.txt").read_text()
        centres, sides = np.hsplit(np.array(text.split(), float).reshape(-1, 8)[:, 1:5], 2)
        given = np.hstack([centres - sides / 2, centres + sides / 2])[:, None] * Image.open(file).width
        cells = [[line[name] for name in ("left", "top", "right", "bottom")] for line in found[file.name]]
        ours = np.array(cells, float).reshape(1, -1, 4)
        middle = (ours[..., :2] + ours[..., 2:]) / 2
        holds = ((given[..., :2] <= middle) & (middle <= given[..., 2:])).all(2)
        shared = np.minimum(given[..., 2:], ours[..., 2:]) - np.maximum(given[..., :2], ours[..., :2])
        areas = sum((each[..., 2:] - each[..., :2]).prod(2) for each in (given, ours))
        ious += [*(shared.prod(2) / (areas - shared.prod(2)))[holds]]
        hits += [*holds.any(1)]
        on_ears += [*holds.any(0)]
    print(f"Labelled ears that hold a found box's centre: {sum(hits)} of {len(hits)}")
    print(f"Found boxes on a labelled ear: {sum(on_ears)} of {len(on_ears)}")
    print(
        f"Their IoU with the labels: mean {np.mean(ious):.3f}, {np.mean(np.array(ious) >= 0.5):.1%} from 0.5"
    )


def variant(
    file: Path, backgrounds: list[Path], random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return a London photograph scaled, turned and on another background, with its moved points."""
    pixels, points = np.asarray(Image.open(file)), london_points(file)
    size, scale = [(1280, 960), (960, 1280), (1600, 900)][random.integers(3)], random.uniform(0.25, 1)
    matrix = cv2.getRotationMatrix2D(points[:2].mean(0), random.uniform(-15, 15), scale)
    matrix[:, 2] += random.uniform(0.3, 0.7, 2) * size - points[:2].mean(0)
    if random.random() < 0.5:
        other = Image.open(backgrounds[random.integers(len(backgrounds))]).crop((100, 380, 540, 500))
    else:
        other = Image.fromarray(random.integers(256, size=(12, 12, 3), dtype=np.uint8))
    is_person = (abs(pixels.astype(int) - pixels[20, 20]).max(2) > 25).astype(np.uint8)
    cv2.fillConvexPoly(is_person, cv2.convexHull(points[:145].astype(np.int32)), (1,))
    smooth = cv2.GaussianBlur(pixels, (0, 0), 0.4 / scale)
    moved, mask = (cv2.warpAffine(each, matrix, size) for each in (smooth, is_person))
    shown = np.where(mask[..., None], moved, np.asarray(other.resize(size, Image.Resampling.BICUBIC)))
    return shown, points @ matrix[:, :2].T + matrix[:, 2]


def measure_eyes(london: Path, backgrounds: list[Path], out: Path) -> None:
    random, truth = np.random.default_rng(0), {}
    (folder := out / "faces").mkdir(parents=True, exist_ok=True)
    for file in london_files(london, held_out=True):
        versions = [(np.asarray(Image.open(file)), london_points(file))]
        versions += [variant(file, backgrounds, random) for _ in range(VARIANTS)]
        for number, (pixels, points) in enumerate(versions):
            Image.fromarray(pixels).save(folder / f"{file.stem}-{number}.jpg", quality=92)
            truth[f"{file.stem}-{number}.jpg"] = points
    found = located(folder, "eyes", out)
    errors, radii = defaultdict(list), []
    for name, points in truth.items():
        for side, pupil in zip("RL", points[:2], strict=True):
            lines = [
                [line[key] for key in ("x", "y", "radius")] for line in found[name] if line["side"] == side
            ]
            eyes = np.array(lines or [["inf"] * 3], float)
            distances = np.linalg.norm(eyes[:, :2] - pupil, axis=1) / np.linalg.norm(points[0] - points[1])
            errors["as photographed" if name.endswith("-0.jpg") else "changed"].append(distances.min())
            radii.append(abs(eyes[distances.argmin(), 2] / iris_radius(points) - 1))
    for kind, own in errors.items():
        within = f"{sum(error <= TOLERANCE for error in own)} of {len(own)} within {TOLERANCE:.0%}"
        print(f"Eyes {kind}: {within}, with their side; median error {np.median(own):.2%}")
    print(f"Eyes found: {sum(map(len, found.values()))}. Median error of the radius: {np.median(radii):.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("ears", "london", "out"):
        parser.add_argument(name, type=Path)
    arguments = parser.parse_args()
    measure_ears(arguments.ears, arguments.out)
    measure_eyes(arguments.london, sorted((arguments.ears / "images").glob("*.jpg")), arguments.out)


if __name__ == "__main__":
    main()
