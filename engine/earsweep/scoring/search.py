"""One-to-many scores: the tile loop of probes against a gallery, in bounded memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from earsweep.core import tuning
from earsweep.core.batches import map_batches, split_rows
from earsweep.core.device import to_device
from earsweep.core.progress import Advance, ignore
from earsweep.scoring.backend import check_product, choose_backend
from earsweep.store.templates import TemplateFile

GROUP = 64  # a tile's width is a multiple of this

Result = TypeVar("Result", covariant=True)


@dataclass(frozen=True)
class Selection:
    """Some rows of a template file, in a given order. They stay in their stored dtype until they are used."""

    file: TemplateFile
    rows: np.ndarray | None = None  # all, by default

    def __len__(self) -> int:
        return len(self.file.templates if self.rows is None else self.rows)

    @property
    def is_half(self) -> bool:
        """Whether the stored fp16 values are the templates as they are scored."""
        return self.file.is_from_embed and self.file.templates.dtype == np.float16

    def load(self, span: range, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return `TemplateFile.floats` of a span. torch converts, since NumPy is slow in fp16."""
        file = self.file
        rows = slice(span.start, span.stop) if self.rows is None else self.rows[span.start : span.stop]
        if file.is_extreme or file.templates.dtype not in (np.float16, np.float32, np.int8):
            return to_device(file.floats(rows), device).to(dtype).contiguous()
        values = to_device(file.templates[rows], device).to(dtype).contiguous()
        if not file.is_from_embed:
            return normalize(values, eps=1e-30)
        return values if (scale := file.about.get("scale", 1)) == 1 else values / scale


class GalleryTile(NamedTuple):
    probes: slice  # among those that the reducer was started for
    entries: range


class GalleryReducer(Protocol[Result]):
    def add(self, tile: GalleryTile, scores: Tensor) -> None:
        """Take [probes, width] scores, which are -inf beyond the entries. The reducer may change them."""

    def result(self) -> Result: ...


def _spans(count: int, size: int, edges: np.ndarray | None) -> list[range]:
    """Cut the gallery into spans of about `size` entries, at `edges` only if they are given."""
    cuts = np.arange(0, count, size)
    if edges is not None:
        cuts = np.unique(edges[np.searchsorted(edges, cuts, "right") - 1])
    return [range(start, stop) for start, stop in pairwise([*cuts.tolist(), count])]


def search(
    gallery: Selection,
    probes: Selection,
    start: Callable[[range], GalleryReducer[Result]],
    device: torch.device,
    advance: Advance = ignore,
    edges: np.ndarray | None = None,
) -> Iterator[Result]:
    """Score every probe against every entry. Yields one reducer's result for each part of the probes.

    Args:
        start: Makes the reducer for a part of the probes.
        advance: Counts finished pairs.
        edges: Where each subject's entries begin, then their end. No tile splits a subject.
    """
    backend = choose_backend(device)
    dtype = backend.dtype if gallery.is_half and probes.is_half else torch.float32
    spans = _spans(len(gallery), tuning.MATCH_GALLERY(device), edges)
    height = min(len(probes), tuning.MATCH_PROBES(device))
    longest = max(map(len, spans))
    backend = check_product(backend, [(height, longest)], {dtype: gallery.file.templates.shape[1]})

    def run(part: range) -> Result:
        held = probes.load(part, dtype, device)
        reducer = start(part)
        buffer = torch.empty(min(height, len(part)) * (longest + GROUP), device=device)
        for span in spans:
            entries = gallery.load(span, dtype, device)
            width = -(-len(span) // GROUP) * GROUP
            for rows in split_rows(range(len(part)), height):
                tile = GalleryTile(slice(rows.start, rows.stop), span)
                scores = buffer[: len(rows) * width].view(len(rows), width)
                backend.interleaved_product(held[tile.probes], entries, scores[:, : len(span)], False)
                scores[:, len(span) :].fill_(-torch.inf)
                reducer.add(tile, scores)
                advance(len(rows) * len(span))
        return reducer.result()

    return map_batches(run, range(len(probes)), tuning.MATCH_HELD(device))
