"""The two training sets, as photographs with outlines of their ears and eyes."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
import torch

from earsweep.alignment import orient
from earsweep.alignment.geometry import hull
from earsweep.alignment.segmenter import checked_mask, load_segmenter
from earsweep.core.progress import Progress
from earsweep.imaging.image import read_image
from earsweep.locating.heads import EAR, EYE, EYE_RADII
from earsweep.settings.shared import SegmenterSettings

HELD_OUT = 3  # every third person of the London Set, in name order, is not trained on
_LONDON_EARS = ([109, 110, 111, *range(115, 120)], [112, 113, 114, *range(120, 125)])
_CIRCLE = np.stack([np.cos(np.linspace(0, 2 * np.pi, 33)), np.sin(np.linspace(0, 2 * np.pi, 33))], 1)


@dataclass
class Label:
    kind: int
    outline: np.ndarray  # [N, 2] x and y, where the first pixel spans 0 to 1
    side: int = 0  # 1 for L, -1 for R, 0 if unknown
    is_exact: bool = True  # if not, the outline holds a region in which this kind may or may not be


@dataclass
class Photograph:
    pixels: np.ndarray  # [H, W, 3] uint8
    labels: list[Label] = field(default_factory=list)
    head: np.ndarray | None = None  # an outline by which to cut the head out


def london_points(photograph: Path) -> np.ndarray:
    """Return a neutral photograph's 189 points: 0 is the right pupil, 1 the left, and 2 to 17 the irises."""
    return np.loadtxt(photograph.with_suffix(".tem"), skiprows=1, max_rows=189)


def iris_radius(points: np.ndarray) -> float:
    """Return the mean of both irises' half widths. Eyelids hide their heights."""
    return float(np.mean([np.ptp(points[first : first + 8, 0]) for first in (2, 10)]) / 2)


def london_files(folder: Path, held_out: bool) -> list[Path]:
    files = sorted(folder.glob("[!.]*.jpg"))
    return [file for number, file in enumerate(files, 1) if (number % HELD_OUT == 0) == held_out]


def read_london(folder: Path) -> list[Photograph]:
    """Read the eyes. The set marks ears even under hair, so those only say where one may be."""
    found = []
    for file in london_files(folder, held_out=False):
        points = london_points(file) + 0.5
        square = _CIRCLE * iris_radius(points) * EYE_RADII / 2
        labels = [Label(EYE, points[0] + square, -1), Label(EYE, points[1] + square, 1)]
        reach = 0.75 * np.linalg.norm(points[0] - points[1]) * _CIRCLE * (0.6, 1)
        labels += [Label(EAR, points[ear].mean(0) + reach, is_exact=False) for ear in _LONDON_EARS]
        head = cv2.convexHull(points.astype(np.float32))[:, 0]
        found.append(Photograph(np.asarray(read_image(file)), labels, head))
    return found


def _upright_copy(copies: list[Path]) -> tuple[np.ndarray, np.ndarray] | None:
    """Return an original's most upright copy with its [N, 4] boxes. Two thirds lie on their side.

    If all copies do, the keypoint on the earlobe tells which way is down.
    """

    def lines(file: Path) -> np.ndarray:  # x, y, width, height, the earlobe's x and y, and its visibility
        text = (file.parent.with_name("labels") / f"{file.stem}.txt").read_text()
        return np.array(text.split(), float).reshape(-1, 8)[:, 1:]

    file = max(copies, key=lambda each: np.log(lines(each)[:, 3] / lines(each)[:, 2]).sum())
    pixels, (centres, sides, lobes, _) = np.asarray(read_image(file)), np.hsplit(lines(file), [2, 4, 6])
    if np.log(sides[:, 1] / sides[:, 0]).sum() < 0:
        offsets = (lobes - centres) / sides
        if not len(down := offsets[(abs(offsets) < 0.6).all(1), 0]):
            return None
        turns = 1 if down.mean() < 0 else -1  # anticlockwise
        pixels, sides = np.rot90(pixels, turns).copy(), sides[:, ::-1]
        centres = (centres[:, ::-1] - 0.5) * (turns, -turns) + 0.5
    return pixels, np.hstack([centres - sides / 2, centres + sides / 2]) * len(pixels)


def cut(pixels: np.ndarray, box: np.ndarray, size: int) -> np.ndarray:
    """Stretch a box to a square. Beyond the image, its border is repeated."""
    width, height = np.maximum(np.rint(box[2:] - box[:2]).astype(int), 1).tolist()
    crop = cv2.getRectSubPix(pixels, (width, height), ((box[:2] + box[2:] - 1) / 2).tolist())
    return cv2.resize(crop, (size, size), interpolation=cv2.INTER_AREA if height > size else cv2.INTER_LINEAR)


def grown(box: np.ndarray, factor: float | np.ndarray) -> np.ndarray:
    centre, half = (box[:2] + box[2:]) / 2, (box[2:] - box[:2]) / 2 * factor
    return np.concatenate([centre - half, centre + half])


def bounds(outline: np.ndarray) -> np.ndarray:
    return np.concatenate([outline.min(0), outline.max(0)])


def read_ears(folder: Path, device: torch.device) -> list[Photograph]:
    """Read EarsDetectionPose. Its boxes are loose, so SAM outlines the ear in each: model-labelled."""
    originals = defaultdict(list)
    for file in sorted((folder / "images").glob("*.jpg")):
        originals[file.name.partition(".rf.")[0]].append(file)
    sam, found = load_segmenter(SegmenterSettings.segmenter, None, device), []
    for pixels, boxes in filter(None, map(_upright_copy, originals.values())):
        labels = []
        for box in boxes:
            frame = grown(box, 1.1)
            (scores,) = sam(torch.tensor(cut(pixels, frame, sam.size))[None])
            mask, fault = checked_mask(scores, (sam.size, sam.size))
            outline = (hull(mask) + 0.5) / sam.size * (frame[2:] - frame[:2]) + frame[:2]
            height = np.ptp(outline[:, 1])
            labels.append(Label(EAR, outline, is_exact=not fault and height > 12))
            labels.append(Label(EYE, outline.mean(0) + 3.5 * height * _CIRCLE, is_exact=False))
        if not labels:  # it may show a part of a face
            labels.append(Label(EYE, (0.5 + _CIRCLE) * len(pixels), is_exact=False))
        found.append(Photograph(pixels, labels))
    _add_sides(found, device)
    return found


def _add_sides(photographs: list[Photograph], device: torch.device) -> None:
    """Split the ears into two sides as `--orient auto` does. Heads that show both tell which side is L."""
    ears = [[own for own in each.labels if own.kind == EAR and own.is_exact] for each in photographs]
    crops = [
        cut(photograph.pixels, grown(bounds(ear.outline), 1.4), orient.SIZE)
        for photograph, own in zip(photographs, ears, strict=True)
        for ear in own
    ]
    pixels = torch.tensor(np.stack(crops), device=device)
    sides = orient.Orienter.pretrained(False).to(device).sides(len(crops), lambda i: [pixels[i]], Progress())
    signs = np.where(sides.mirror, -1, 1) * ~sides.uncertain
    for ear, sign in zip((ear for own in ears for ear in own), signs, strict=True):
        ear.side = int(sign)
    pairs = [sorted(own, key=lambda ear: ear.outline[:, 0].mean()) for own in ears if len(own) == 2]
    votes = np.array([(-right.side, left.side) for right, left in pairs]).ravel()
    print(f"Sides: {(votes > 0).sum()} ears of two-eared heads vote one way, {(votes < 0).sum()} the other.")
    for ear in (ear for own in ears for ear in own):
        ear.side *= int(np.sign(votes.sum()))
