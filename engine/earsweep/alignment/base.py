"""The interface of an alignment. The base class itself is `--align resize`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from earsweep.core.device import to_device
from earsweep.core.size import Size
from earsweep.data.samples import Samples
from earsweep.imaging.decoder import Batch
from earsweep.imaging.pixels import Example
from earsweep.imaging.readers import View
from earsweep.imaging.stream import Crops
from earsweep.settings.shared import AlignSettings


@dataclass(frozen=True)
class Aligned:
    """A batch on its way to a network. Arrays and tensors hold its usable rows; tensors are on the device."""

    batch: Batch
    mirror: Tensor | np.ndarray | None = None  # [B] bool; an array if the host knows it
    uncertain: Tensor | None = None  # [B] bool, where `--orient auto` has just decided
    pixels: list[Tensor] = field(default_factory=list)  # [B, H, W, 3] uint8 for each size, once aligned
    fallbacks: dict[int, str] = field(default_factory=dict)  # row -> reason
    fans: np.ndarray | None = None  # [B, 17, 2]
    examples: list[Example] = field(default_factory=list)

    def mirrored(self, view: View) -> Tensor:
        """Return the pixels of a view, with those images mirrored that `mirror` marks."""
        pixels = self.batch.pixels[view]
        if self.mirror is None:
            return pixels
        return torch.where(to_device(self.mirror, pixels.device)[:, None, None, None], pixels.flip(2), pixels)


class Alignment:
    """Says what to decode, and aligns it batch by batch. A subclass checks its inputs in `__init__`."""

    uses_maps: ClassVar[bool] = False  # whether it takes --map, --masks, --landmarks and a segmenter
    default_size: ClassVar[int | None] = None  # for a model that has no size of its own

    def __init__(self, settings: AlignSettings, samples: Samples, device: torch.device) -> None:
        self.identity: dict[str, Any] = {}  # everything that the aligned pixels depend on, as JSON
        self.default_orient: str | None = None  # set by an alignment that `--orient auto` does not suit
        self.needs_masks = False  # True until `use_masks` has been given the masks of a segmenter

    def use_masks(self, masks: Mapping[str, Path | None]) -> None:
        """Take the mask files that a segmenter wrote, keyed by sample path."""
        raise NotImplementedError

    def view(self, size: Size) -> View:
        """Return what must be decoded for aligned images of this size."""
        return View(size)

    def views(self, sizes: Sequence[Size]) -> list[View]:
        return [*map(self.view, sizes)]

    def crops(self, samples: Samples) -> Crops | None:
        """Return each row's crop, if a view is cropped."""
        return None

    def inputs(self, samples: Samples, row: int) -> Any:
        """Return, as JSON, what a row's pixels depend on besides its file and the flags."""
        return None

    def align(
        self, batches: Iterable[Aligned], samples: Samples, sizes: Sequence[Size], shown: Sequence[int] = ()
    ) -> Iterator[Aligned]:
        """Give each decoded batch its `pixels`, and `examples` of the rows that are `shown`."""
        for each in batches:
            pixels = [each.mirrored(self.view(size)) for size in sizes if each.batch.pixels]
            yield replace(each, pixels=pixels)
