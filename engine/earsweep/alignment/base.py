"""The interface of an alignment. The base class itself is `--align resize`."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch

from earsweep.core.size import Size
from earsweep.data.samples import Samples
from earsweep.imaging.pixels import Pixels, Reader
from earsweep.settings.shared import AlignSettings


class Alignment:
    """Turns samples into pixels. A subclass checks its inputs in `__init__` and overrides `pixels`."""

    uses_maps: ClassVar[bool] = False  # whether it takes --map, --masks, --landmarks and a segmenter
    default_size: ClassVar[int | None] = None  # for a model that has no size of its own

    def __init__(self, settings: AlignSettings, samples: Samples, device: torch.device) -> None:
        self.identity: dict[str, Any] = {}  # everything that the aligned pixels depend on, as JSON
        self.default_orient = "none"
        self.needs_masks = False  # True until `use_masks` has been given the masks of a segmenter

    def use_masks(self, masks: Mapping[str, Path | None]) -> None:
        """Take the mask files that a segmenter wrote, keyed by sample path."""
        raise NotImplementedError

    def pixels(self, samples: Samples, size: Size, mirrored: Collection[str], reader: Reader) -> Pixels:
        """Decode and align any part of the samples. The images whose path is in `mirrored` are mirrored."""
        return reader.decode(samples, size, mirrored)
