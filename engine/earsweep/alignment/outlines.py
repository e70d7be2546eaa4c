"""Compute each image's map and fan from its mask and landmarks, a batch at a time.

An ear's mask is so small that opening it is mostly Python, which threads cannot share. So a large job gives
its batches to processes.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch

from earsweep.alignment.geometry import fans, hull, long_axis
from earsweep.alignment.maps import Maps
from earsweep.core import tuning
from earsweep.core.parallel import map_ahead
from earsweep.core.size import Size
from earsweep.data.boxes import PixelBox
from earsweep.imaging.boxes import box_corners, size_of
from earsweep.imaging.image import UnusableImage

FanStart = Literal["top", "axis"] | None  # where the sampling of the hull starts; None for no fan


@dataclass(frozen=True)
class Outlines:
    """The maps and fans of one batch's usable rows, and the reasons why its other rows are unusable."""

    rows: np.ndarray
    regions: list[np.ndarray]  # [H, W] bool, mirrored where the image is
    fans: np.ndarray | None  # [B, 17, 2]
    notes: list[list[str]]  # on fallbacks
    unusable: dict[int, str]


class OutlineImage(NamedTuple):
    path: str
    size: tuple[int, int]  # width and height, before the box applies
    box: PixelBox | None
    is_mirrored: bool


class OutlineTask(NamedTuple):
    """One batch, whose outlines are wanted at each of the `frames`."""

    maps: Maps
    images: Mapping[int, OutlineImage]  # by row
    frames: Sequence[Size]
    start: FanStart


def _outline(task: OutlineTask) -> list[Outlines]:
    made, unusable = {}, {}
    for row, (path, size, box, _) in task.images.items():
        try:
            made[row] = [task.maps.make(path, size, frame, box) for frame in task.frames]
        except UnusableImage as error:
            unusable[row] = str(error)
    images = [task.images[row] for row in made]
    sizes = [size_of(box_corners(each.box, each.size)) for each in images]
    flags = [each.is_mirrored for each in images]
    found = []
    for number in range(len(task.frames)):
        maps = [each[number] for each in made.values()]
        regions = [region[:, ::-1] if flag else region for (region, _), flag in zip(maps, flags, strict=True)]
        axes = np.array([*map(long_axis, regions, sizes)]) if task.start == "axis" else None
        points = fans([*map(hull, regions)], axes) if task.start and made else None
        found.append(Outlines(np.array([*made]), regions, points, [notes for _, notes in maps], unusable))
    return found


def outlines(tasks: Iterable[OutlineTask], job_size: int) -> Iterator[list[Outlines]]:
    """Yield each task's outlines in order. Later ones are computed while the caller uses one."""
    is_large = job_size >= tuning.MIN_IMAGES_FOR_PROCESSES
    workers = min(torch.get_num_threads(), tuning.MAX_PROCESSES) if is_large else 1
    return map_ahead(_outline, tasks, workers, processes=is_large)
