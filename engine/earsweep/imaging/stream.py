"""The stream of images: readers in parallel, then a decoder, each a few batches ahead of its consumer."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import torch

from earsweep.core import tuning
from earsweep.core.batches import split_rows
from earsweep.core.device import to_host
from earsweep.core.driver import dali_extra
from earsweep.core.errors import EarsweepError, first_line, missing_extra
from earsweep.core.parallel import map_ahead
from earsweep.core.size import Size
from earsweep.core.timing import timed
from earsweep.data.files import take_files
from earsweep.data.samples import Samples, evenly_spaced
from earsweep.imaging.decoder import Batch, BatchSeconds, Decoder, PillowDecoder, Prepared
from earsweep.imaging.readers import Crop, Task, View, load

if TYPE_CHECKING:
    from earsweep.imaging.dali import DaliDecoder

log = logging.getLogger(__name__)

# In grey levels from Pillow's pixels, on average. Noise of 0.17 moves some EERs by more than 0.001.
MAX_DISAGREEMENT = 0.05
COMPARED = 32  # images on which `auto` compares the decoders

Crops = Callable[[int], Crop]  # by row


@dataclass
class Stream:
    """Turns rows of a set into batches of pixels. Each file is read once, for all views."""

    decoder: Decoder
    batch: int
    bit_depth: int | None = None
    converted: int = 0  # files that Pillow has decoded for DALI

    def __call__(
        self,
        samples: Samples,
        rows: Sequence[int] | np.ndarray,
        views: Sequence[View],
        crops: Crops | None = None,
    ) -> Iterator[Batch]:
        waits: list[float] = []  # for the readers, since the decoder's last batch

        def prepared() -> Iterator[Prepared]:
            for each, took in timed(self._read(samples, rows, [*dict.fromkeys(views)], crops)):
                waits.append(took)
                yield each

        for batch, took in timed(self.decoder.decode(prepared())):
            seconds = BatchSeconds(batch.seconds.read, batch.seconds.decode + took - sum(waits), took)
            waits.clear()
            yield replace(batch, seconds=seconds)

    def _read(
        self, samples: Samples, rows: Sequence[int] | np.ndarray, views: Sequence[View], crops: Crops | None
    ) -> Iterator[Prepared]:
        readers = min(torch.get_num_threads(), tuning.MAX_READERS)
        share = min(tuning.READER_TASK, self.batch, len(rows) // readers + 1)
        starts = range(0, len(rows), self.batch)

        def batches() -> Iterator[Sequence[int]]:
            return ([*map(int, rows[start : start + self.batch])] for start in starts)

        def task(own: Sequence[int]) -> Task:
            files, windows = take_files(samples.files, own), [*map(crops, own)] if crops else []
            boxes = [*map(samples.box, own)] if samples.has_boxes else []
            return Task(files, windows, views, self.bit_depth, self.decoder.name == "dali", boxes)

        tasks = (task(own) for batch in batches() for own in split_rows(batch, share))
        with closing(map_ahead(load, tasks, readers, samples.suits_processes(len(rows)))) as results:
            for batch in batches():
                parts = list(islice(results, -(-len(batch) // share)))
                self.converted += sum(part.converted for part in parts)
                usable = [part.images for part in parts if part.images]
                busy = np.sum([(part.read_seconds, part.decode_seconds) for part in parts], 0) / readers
                found = replace(Batch.of(batch, parts), seconds=BatchSeconds(*busy.tolist()))
                yield found, {v: [each[v] for each in usable] for v in views if usable}


def dali_decoder(device: torch.device, batch: int) -> "DaliDecoder":
    """Start a DALI decoder, or raise an error that says why it cannot start."""
    try:
        from earsweep.imaging.dali import DaliDecoder

        return DaliDecoder(device, batch)
    except ModuleNotFoundError as error:
        raise missing_extra("DALI", dali_extra(torch.version.cuda)) from error
    except (ImportError, RuntimeError) as error:
        raise EarsweepError(f"DALI does not start ({first_line(error)}). Use --decoder pillow.") from error


def disagreement(stream: Stream, samples: Samples, size: Size) -> float:
    """Return the mean difference from Pillow's pixels on a few of the samples, in grey levels."""
    rows, view = evenly_spaced(len(samples), min(COMPARED, stream.batch)), View(size)
    pillow = Stream(PillowDecoder(torch.device("cpu")), stream.batch, stream.bit_depth)
    (ours,), (theirs,) = (each(samples, rows, [view]) for each in (stream, pillow))
    if ours.unusable.keys() != theirs.unusable.keys():
        return 255.0
    if not ours.pixels:
        return 0.0
    (found,) = to_host(ours.pixels[view])
    return float(abs(found.astype("f4") - theirs.pixels[view].numpy()).mean())


def choose_decoder(
    name: str, device: torch.device, batch: int, samples: Samples, size: Size, bit_depth: int | None = None
) -> Decoder:
    """Return the named decoder. `auto` is DALI on a GPU if it matches Pillow on some files, else Pillow."""
    if name == "dali":
        return dali_decoder(device, batch)
    if name == "auto" and tuning.DEFAULT_DECODER(device) == "dali":
        try:
            decoder = dali_decoder(device, batch)
            if (gap := disagreement(Stream(decoder, batch, bit_depth), samples, size)) <= MAX_DISAGREEMENT:
                return decoder
            log.warning("Decoding with Pillow: DALI differs from it by %.2f grey levels here.", gap)
        except Exception as error:  # whatever is wrong with DALI, Pillow can do the job
            log.warning("Decoding with Pillow: %s.", first_line(error))
    return PillowDecoder(device)
