"""The decoder interface, and the Pillow decoder."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from earsweep.core.device import to_device
from earsweep.imaging.readers import Loaded, View


class BatchSeconds(NamedTuple):
    """What a batch has cost. The readers' time is divided by their number."""

    read: float = 0.0
    decode: float = 0.0  # in the readers, and in the decoder
    waited: float = 0.0  # by the stream's consumer, for the readers and the decoder


@dataclass(frozen=True)
class Batch:
    """Some rows of a set. `sizes` and `pixels` hold only the usable ones."""

    rows: Sequence[int]
    digests: list[str]  # of the files, row for row
    unusable: dict[int, str]  # row -> reason
    sizes: list[tuple[int, int]]  # the upright images' width and height, before any box applies
    pixels: dict[View, Tensor] = field(default_factory=dict)  # [B, H, W, 3] uint8; empty if none is usable
    peaks: dict[int, int] = field(default_factory=dict)  # row -> highest value, of 16-bit images
    seconds: BatchSeconds = field(default_factory=BatchSeconds, compare=False)

    @classmethod
    def of(cls, rows: Sequence[int], parts: Sequence[Loaded]) -> "Batch":
        """Join what the readers found out about consecutive parts of the rows."""
        digests: list[str] = []
        unusable: dict[int, str] = {}
        peaks: dict[int, int] = {}
        for part in parts:
            peaks |= {rows[len(digests) + index]: peak for index, peak in part.peaks.items()}
            unusable |= {rows[len(digests) + index]: reason for index, reason in part.unusable.items()}
            digests += part.digests
        return cls(rows, digests, unusable, [size for part in parts for size in part.sizes], peaks=peaks)

    @property
    def usable(self) -> Sequence[int]:
        return [row for row in self.rows if row not in self.unusable] if self.unusable else self.rows

    def without(self, failed: dict[int, str]) -> "Batch":
        """Drop rows that have proved unusable after they were read."""
        if not failed:
            return self
        kept = np.array([index for index, row in enumerate(self.usable) if row not in failed], np.int64)
        pixels = {view: each[to_device(kept, each.device)] for view, each in self.pixels.items() if len(kept)}
        sizes = [self.sizes[index] for index in kept]
        return replace(self, unusable=self.unusable | failed, sizes=sizes, pixels=pixels)


# A batch that has no pixels yet, and for each view what the readers prepared.
Prepared = tuple[Batch, dict[View, list[Any]]]


class Decoder(Protocol):
    """Turns what the readers prepared into upright RGB pixels on the device."""

    name: str

    def decode(self, batches: Iterable[Prepared]) -> Iterator[Batch]: ...


@dataclass
class PillowDecoder:
    """The readers decode with Pillow, so all that is left is the copy to the device."""

    device: torch.device
    name = "pillow"

    def decode(self, batches: Iterable[Prepared]) -> Iterator[Batch]:
        for batch, views in batches:
            parts = {view: [to_device(each, self.device) for each in own] for view, own in views.items()}
            yield replace(batch, pixels={view: torch.cat(own) for view, own in parts.items()})
