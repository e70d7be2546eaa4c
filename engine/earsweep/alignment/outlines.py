"""Compute each image's map and fan from its mask and landmarks, a batch at a time.

An ear's mask is so small that opening it is mostly Python, which threads cannot share. So a large job gives
its batches to processes.
"""

import multiprocessing
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import cv2
import numpy as np
import torch
from joblib import Parallel, delayed

from earsweep.alignment.geometry import fans, hull, long_axis
from earsweep.alignment.maps import Maps
from earsweep.core import tuning
from earsweep.core.batches import split_rows
from earsweep.core.size import Size
from earsweep.data.samples import Samples
from earsweep.imaging.decoder import map_usable
from earsweep.imaging.image import upright_size

FanStart = Literal["top", "axis"] | None  # where the sampling of the hull starts; None for no fan


@dataclass(frozen=True)
class Outlines:
    """The maps and fans of one batch's usable rows, and the reasons why its other rows are unusable."""

    rows: np.ndarray
    regions: list[np.ndarray]  # [H, W] bool, mirrored where the image is
    fans: np.ndarray | None  # [B, 17, 2]
    notes: list[list[str]]  # on fallbacks
    unusable: dict[int, str]


def _outline(
    maps: Maps, images: Mapping[int, tuple[str, Path, bool]], size: Size, start: FanStart
) -> Outlines:
    """Compute one batch. `images` gives each row's path, its file, and whether it is mirrored."""
    if multiprocessing.parent_process():  # OpenCV's own threads would compete with the other processes
        cv2.setNumThreads(1)

    def make(row: int) -> tuple[np.ndarray, list[str]]:
        path, file, mirrored = images[row]
        region, notes = maps.make(path, file, size)
        return region[:, ::-1] if mirrored else region, notes

    unusable: dict[int, str] = {}
    found = map_usable(make, list(images), unusable)
    regions = [region for region, _ in found.values()]
    axes = None
    if start == "axis":
        axes = np.array([long_axis(each, upright_size(images[row][1])) for row, (each, _) in found.items()])
    points = fans([hull(region) for region in regions], axes) if start and found else None
    return Outlines(np.array(list(found)), regions, points, [notes for _, notes in found.values()], unusable)


def outlines(
    samples: Samples, maps: Maps, mirrored: Container[str], size: Size, start: FanStart
) -> Iterator[Outlines]:
    """Yield the batches in the samples' order. Later ones are computed while the caller uses one."""

    def task(rows: range) -> Any:
        # Files are named in full, since a process may have started in another working directory.
        images = {
            row: (samples.paths[row], samples.files[row].absolute(), samples.paths[row] in mirrored)
            for row in rows
        }

        def for_batch(sources: Mapping[str, Any]) -> dict[str, Any]:
            found = {path: sources[path] for path, _, _ in images.values() if path in sources}
            return {path: each.absolute() if isinstance(each, Path) else each for path, each in found.items()}

        batch_maps = replace(maps, masks=for_batch(maps.masks), landmarks=for_batch(maps.landmarks))
        return delayed(_outline)(batch_maps, images, size, start)

    job_size = max(len(maps.masks), len(maps.landmarks))  # the samples may be only a part of the job
    may_start = not multiprocessing.current_process().daemon  # Dask's workers are daemons
    alone = job_size < tuning.MIN_IMAGES_FOR_PROCESSES or not may_start
    pool = Parallel(1 if alone else min(torch.get_num_threads(), tuning.MAX_PROCESSES), return_as="generator")
    return pool(map(task, split_rows(range(len(samples)), tuning.DECODE_BATCH)))
