"""The images and points that a landmark network learns from."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from earsweep.alignment.landmark_model import load_landmark_model
from earsweep.alignment.landmarks import (
    LANDMARK_SUFFIXES,
    landmark_fractions,
    landmarks_fingerprint,
    require_own_size,
)
from earsweep.core.errors import EarsweepError
from earsweep.data.samples import Samples
from earsweep.data.sidecars import find_sidecars
from earsweep.imaging.boxes import box_corners, size_of
from earsweep.imaging.image import UnusableImage
from earsweep.imaging.pixels import Reader, empty_pixels, require_usable
from earsweep.imaging.readers import View
from earsweep.settings.shared import MapSettings

HELD_SIZE = 112  # of the images in memory, a little over the network's input, for augmentation
MIN_POINTS = 3


@dataclass(frozen=True)
class LandmarkSet:
    samples: Samples
    pixels: Tensor  # [N, HELD_SIZE, HELD_SIZE, 3] uint8
    points: np.ndarray  # [N, K, 2] fractions; NaN where one is missing
    sizes: np.ndarray  # [N, 2] width and height

    def held_out(self, share: float, seed: int) -> np.ndarray:
        """Mark a share of the people, or of the images if there are no subjects or only one."""
        persons = self.samples.persons
        groups = np.array(persons if all(persons) and len(set(persons)) > 1 else self.samples.paths)
        names = np.random.default_rng(seed).permutation(np.unique(groups))
        count = min(len(names) - 1, max(round(share * len(names)), share > 0))
        return np.isin(groups, names[:count])


class LandmarkSource:
    """The points of `--landmarks`: from files, or from a model that then is the teacher."""

    def __init__(self, settings: MapSettings, samples: Samples, device: torch.device) -> None:
        self._samples = samples
        self._model = model = load_landmark_model(settings, device)
        files = {} if model else find_sidecars(samples, settings.landmarks, "landmarks", LANDMARK_SUFFIXES)
        if files is None:
            raise EarsweepError(
                "--task landmarks needs the points. Give --landmarks, or a `landmarks` column."
            )
        if files:
            require_own_size(samples, files)
        self._files = files
        self.fingerprint = model.fingerprint if model else landmarks_fingerprint(files.values())

    def _from_files(self, rows: Sequence[int], sizes: Sequence[tuple[int, int]]) -> list[np.ndarray | str]:
        """Return each row's points, or why it has none."""
        found: list[np.ndarray | str] = []
        for row, size in zip(rows, sizes, strict=True):
            file, box = self._files[self._samples.paths[row]], self._samples.box(row)
            try:
                corners = box_corners(box, size) if box else None
                found.append(
                    landmark_fractions(file, size, corners) if file else "no landmarks in the manifest"
                )
            except UnusableImage as error:
                found.append(str(error))
        return found

    def read(self, reader: Reader) -> LandmarkSet:
        """Decode every image with its points. Those with another number of points than most are skipped."""
        samples, model = self._samples, self._model
        views = [View(HELD_SIZE), *([View(model.size)] if model else [])]
        pixels = empty_pixels(len(samples), HELD_SIZE, reader.device)
        points, sizes, unusable = dict[int, np.ndarray](), np.zeros((len(samples), 2)), dict[int, str]()
        with reader.progress.task("Decoding", len(samples)) as advance:
            for batch in reader.stream(samples, range(len(samples)), views):
                unusable |= batch.unusable
                if rows := [*batch.usable]:
                    pixels[rows] = batch.pixels[views[0]].to(pixels.device)
                    sizes[rows] = crops = [
                        *map(size_of, map(box_corners, map(samples.box, rows), batch.sizes))
                    ]
                    found = (
                        model(batch.pixels[views[1]], crops) if model else self._from_files(rows, batch.sizes)
                    )
                    for row, own in zip(rows, found, strict=True):
                        if isinstance(own, str):
                            unusable[row] = own
                        else:
                            points[row] = own
                advance(len(batch.rows))
        for usual, _ in Counter(map(len, points.values())).most_common(1):
            for row, own in points.items():
                if len(own) != usual:
                    unusable[row] = f"has {len(own)} landmarks, and most images have {usual}"
                elif len(np.unique(own[np.isfinite(own).all(1)], axis=0)) < MIN_POINTS:
                    unusable[row] = f"has fewer than {MIN_POINTS} landmarks"
        usable = require_usable(samples, unusable, reader.strict)
        rows = [row for row in points if row not in unusable]
        return LandmarkSet(usable, pixels[rows], np.array([points[row] for row in rows], "f4"), sizes[rows])
