"""One-to-many search: the best gallery entries for each probe."""

from collections.abc import Iterator
from itertools import chain

import torch

from earsweep.core import tuning
from earsweep.core.batches import map_batches, split_rows
from earsweep.core.progress import Advance
from earsweep.store.templates import TemplateFile


def search_gallery(
    gallery: TemplateFile, probes: TemplateFile, count: int, device: torch.device, advance: Advance
) -> Iterator[list[tuple[int, float]]]:
    """Yield, for each probe, up to `count` gallery rows with their scores, the best first."""

    def search(rows: range) -> list[list[tuple[int, float]]]:
        block = torch.from_numpy(probes.floats(slice(rows.start, rows.stop))).to(device)
        scores, indices = [], []
        for span in split_rows(range(len(gallery.paths)), tuning.MATCH_GALLERY):
            entries = torch.from_numpy(gallery.floats(slice(span.start, span.stop))).to(device)
            best = (block @ entries.T).topk(min(count, len(entries)))
            scores.append(best.values)
            indices.append(best.indices + span.start)
        best = torch.cat(scores, 1).topk(min(count, len(gallery.paths)))
        found = zip(torch.cat(indices, 1).gather(1, best.indices).tolist(), best.values.tolist(), strict=True)
        return [list(zip(*each, strict=True)) for each in found]

    return chain.from_iterable(map_batches(search, range(len(probes.paths)), tuning.MATCH_PROBES, advance))
