"""Read the boxes that labelling tools save: COCO JSON, LabelMe and YOLO."""

import json
import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from earsweep.core.errors import EarsweepError, first_line, suggest
from earsweep.data.boxes import BOX, FRAME, PixelBox
from earsweep.data.manifest import sample_names
from earsweep.data.samples import Samples
from earsweep.data.table import clean_path, read_text

_EAR = re.compile(r"(?<![a-z])(left|right|l|r)?ears?(?![a-z])|^ear(left|right)$", re.IGNORECASE)
_YOLO_LINE = re.compile(r"\s*\d+(\.0*)?(\s+-?[\d.]+([eE][-+]?\d+)?){4,}\s*")


class Annotation(NamedTuple):
    label: str
    box: PixelBox


Annotations = Mapping[str, Sequence[Annotation]]  # by the image's path, without its suffix


def _stem(path: str) -> str:
    return posixpath.splitext(clean_path(path))[0]


def _around(xs: Iterable[float], ys: Iterable[float], width: Any, height: Any) -> PixelBox:
    (left, *_, right), (top, *_, bottom) = sorted(map(float, xs)), sorted(map(float, ys))
    if not all(map(math.isfinite, (left, top, right, bottom))):
        raise ValueError("a coordinate is no number")
    return PixelBox(left, top, right, bottom, (float(width), float(height)) if width and height else ())


def _coco(content: Any) -> Annotations:
    labels = {each["id"]: str(each["name"]) for each in content.get("categories", ())}
    images = {each["id"]: each for each in content["images"]}
    found = defaultdict(list)
    for each in content["annotations"]:
        if not each.get("iscrowd"):
            (x, y, width, height), image = map(float, each["bbox"]), images[each["image_id"]]
            box = _around((x, x + width), (y, y + height), image.get("width"), image.get("height"))
            label = labels.get(each.get("category_id"), str(each.get("category_id")))
            found[_stem(image["file_name"])].append(Annotation(label, box))
    return found


def _labelme(content: Any) -> list[Annotation]:
    found = []
    for shape in content["shapes"]:
        kind, points = shape.get("shape_type") or "polygon", shape["points"]
        if kind == "circle":
            (x, y), radius = points[0], math.dist(*points)
            points = [(x - radius, y - radius), (x + radius, y + radius)]
        if kind not in ("point", "points", "line"):
            xs, ys = zip(*points, strict=True)
            box = _around(xs, ys, content.get("imageWidth"), content.get("imageHeight"))
            found.append(Annotation(str(shape["label"]), box))
    return found


def _yolo_settings(folder: Path) -> tuple[dict[int, str], bool]:
    """Return the names of the classes, and whether lines end in keypoints, from a nearby description."""
    for parent in (folder, *folder.resolve().parents[:2]):
        if (file := parent / "data.yaml").is_file():
            content = yaml.safe_load(read_text(file))
            names = content.get("names", ())
            return dict(names if isinstance(names, dict) else enumerate(names)), "kpt_shape" in content
        if (file := parent / "classes.txt").is_file():
            return dict(enumerate(map(str.strip, read_text(file).splitlines()))), False
    return {}, False


def _yolo(lines: Iterable[str], names: Mapping[int, str], has_keypoints: bool) -> list[Annotation]:
    found = []
    for line in lines:
        if not _YOLO_LINE.fullmatch(line):
            raise ValueError(f"`{line[:40]}` is not a class and four numbers")
        number, *values = map(float, line.split())
        is_pose = has_keypoints or (len(values) % 3 == 1 and set(values[6::3]) <= {0, 1, 2})
        if len(values) > 5 and not is_pose:  # a polygon, perhaps with a confidence after it
            box = _around(values[:-1:2], values[1::2], 1, 1)
        else:
            x, y, width, height = values[:4]
            box = _around((x - width / 2, x + width / 2), (y - height / 2, y + height / 2), 1, 1)
        if max(box.right, box.bottom) > 1.5:
            raise ValueError(f"`{line[:40]}` is not in fractions of the image")
        found.append(Annotation(str(names.get(int(number), int(number))), box))
    return found


def read_annotations(path: Path) -> Annotations:
    """Read a COCO file, or a folder with one LabelMe or YOLO file per image."""
    if not path.exists():
        raise EarsweepError(f"--boxes {path}: no such file or folder. Check the path.")
    folder, file = path if path.is_dir() else path.parent, path
    files = sorted(each for each in path.rglob("[!.]*") if each.is_file()) if path.is_dir() else [path]
    found: dict[str, Sequence[Annotation]] = {}
    try:
        yolo = _yolo_settings(folder)
        for file in files:
            name = _stem(file.relative_to(folder).as_posix())
            if file.suffix.lower() == ".json":
                content = json.loads(read_text(file))
                if "shapes" in content:
                    found[name] = _labelme(content)
                elif "annotations" in content:
                    home = "".join(name.rpartition("/")[:2])
                    found |= {home + own: boxes for own, boxes in _coco(content).items()}
            elif file.suffix.lower() == ".txt":
                lines = [line for line in read_text(file).splitlines() if line.strip()]
                if any(map(_YOLO_LINE.fullmatch, lines)):  # else it is a list of classes, or a note
                    found[name] = _yolo(lines, *yolo)
    except (ValueError, TypeError, KeyError, AttributeError, yaml.YAMLError) as error:
        cause = f"lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise EarsweepError(f"{file}: its boxes cannot be read ({cause}). Export it again.") from error
    if not any(found.values()):
        remedy = "Give a COCO JSON file, or a folder of LabelMe's .json or YOLO's .txt files."
        raise EarsweepError(f"--boxes {path}: holds no boxes. {remedy}")
    return found


def _chosen_labels(path: Path, annotations: Annotations, wanted: Sequence[str]) -> set[str]:
    labels = {each.label for own in annotations.values() for each in own}
    for label in set(wanted) - labels:
        raise EarsweepError(f"{path}: no box has the label `{label}`.{suggest(label, labels)}")
    if chosen := set(wanted) or (labels if len(labels) == 1 else set(filter(_EAR.search, labels))):
        return chosen
    raise EarsweepError(f"{path}: has the labels {', '.join(sorted(labels))}. Choose with --box-label.")


def _names_of(path: Path, images: Sequence[str], names: Iterable[str]) -> list[str | None]:
    """Return each image's name in the annotations: its own, or one with more or fewer folders in front."""
    by_ending = defaultdict(list)
    for name in names:
        by_ending[name.rpartition("/")[2]].append(name)
    found, taken = [], dict[str, str]()
    for image in images:
        stem = _stem(image)
        near = by_ending[stem.rpartition("/")[2]]
        fits = [stem] * (stem in near) or [
            n for n in near if n.endswith(f"/{stem}") or stem.endswith(f"/{n}")
        ]
        if len(fits) > 1 or (fits and taken.setdefault(fits[0], image) != image):
            cause = f"it is unclear whether the boxes of `{fits[0]}` are those of {image}"
            raise EarsweepError(f"{path}: {cause}. Give the files the folders that they have in DATA.")
        found.append(fits[0] if fits else None)
    return found


def with_annotations(samples: Samples, path: Path, labels: Sequence[str]) -> Samples:
    """Return one sample for each box of an image. An image with no box is skipped."""
    if samples.has_boxes:
        raise EarsweepError(f"{samples.source}: has boxes of its own. Leave out --boxes.")
    samples.require_own_images()
    annotations = read_annotations(path)
    chosen = _chosen_labels(path, annotations, labels)
    names = _names_of(path, samples.paths, annotations)
    boxes = [sorted({a.box for a in annotations.get(name or "", ()) if a.label in chosen}) for name in names]
    if not any(boxes):
        cause = f"has no box for any image of DATA, such as {samples.paths[0]}"
        raise EarsweepError(f"{path}: {cause}. It names `{next(iter(annotations))}`. Check the paths.")
    kept = samples.without({row: f"no box in {path.name}" for row, own in enumerate(boxes) if not own})
    kept = kept.take([row for row, own in enumerate(filter(None, boxes)) for _ in own])
    *corners, frames = zip(*(box for own in boxes for box in own), strict=True)
    columns = {**kept.columns, **{name: [*map(str, own)] for name, own in zip(BOX, corners, strict=True)}}
    columns[FRAME] = ["x".join(f"{side:g}" for side in frame) for frame in frames]
    columns["path"] = sample_names(path, [*kept.paths], columns, lambda row: kept.paths[row])
    return replace(kept, columns=columns)
