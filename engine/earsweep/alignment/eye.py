"""The periocular crop: a square of 7.6 radii around the centre of the sclera circle."""

from functools import partial

import torch

from earsweep.alignment.base import Alignment
from earsweep.alignment.eye_box import eye_box
from earsweep.core.errors import EarsweepError
from earsweep.core.size import Size
from earsweep.data.samples import Samples
from earsweep.imaging.readers import View
from earsweep.imaging.stream import Crops
from earsweep.settings.shared import AlignSettings
from earsweep.store.fingerprint import fingerprint

COLUMNS = ("x", "y", "radius", "corner_distance")


class EyeCrop(Alignment):
    """`--align eye`: crops a square around the eye that the manifest locates, and stretches it to size."""

    def __init__(self, settings: AlignSettings, samples: Samples, device: torch.device) -> None:
        super().__init__(settings, samples, device)
        for name in ("x", "y", "corner_distance" if "corner_distance" in samples.columns else "radius"):
            if not any(samples.column(name)):
                raise EarsweepError(f"{samples.source}: --align eye needs `{name}`, and no sample has one.")
        self._ratio = settings.eye_ratio
        positions = fingerprint(samples.columns.get(name) for name in COLUMNS)
        self.identity = {"eye_ratio": self._ratio, "eye_positions_fingerprint": positions}
        self.default_orient = "labels" if "side" in samples.columns else "none"

    def view(self, size: Size) -> View:
        return View(size, is_cropped=True)

    def inputs(self, samples: Samples, row: int) -> dict[str, str]:
        return {name: samples.columns[name][row] for name in COLUMNS if name in samples.columns}

    def crops(self, samples: Samples) -> Crops:
        return lambda row: partial(eye_box, self.inputs(samples, row), self._ratio)
