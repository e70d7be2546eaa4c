"""A job's reader of images: it streams a set, or decodes all of it into one tensor."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from math import prod
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from earsweep.core import tuning
from earsweep.core.background import in_background
from earsweep.core.batches import map_batches
from earsweep.core.device import free_memory
from earsweep.core.errors import EarsweepError
from earsweep.core.memory import format_bytes
from earsweep.core.parallel import map_ahead
from earsweep.core.progress import Progress
from earsweep.core.size import Size, format_size, height_width
from earsweep.data.boxes import PixelBox
from earsweep.data.files import File, read_file
from earsweep.data.samples import Samples, evenly_spaced
from earsweep.imaging.boxes import read_crop
from earsweep.imaging.decoder import Batch
from earsweep.imaging.depth import DIM, MAX_BITS, require_full_range
from earsweep.imaging.image import UnusableImage, deep_peak
from earsweep.imaging.readers import View
from earsweep.imaging.stream import Crops, Stream, choose_decoder
from earsweep.store.fingerprint import fingerprint

T = TypeVar("T")

DEPTH_SAMPLE = 256  # images that tell whether a set uses all of its 16 bits


class ImageFacts(NamedTuple):
    digest: str  # of the pixels
    width: int
    height: int


class Example(NamedTuple):
    """The stages of one image's alignment, for a contact sheet."""

    image: np.ndarray
    region: np.ndarray
    fan: np.ndarray | None
    result: np.ndarray


@dataclass(frozen=True)
class Pixels:
    """The decoded, and perhaps aligned, images of the usable samples."""

    samples: Samples
    values: Tensor  # [N, H, W, 3] uint8, row for row, if the pixels were to be held
    decoder: str
    mirrored: list[str]  # paths
    fallbacks: list[tuple[str, str]] = field(default_factory=list)  # path, reason
    fans: np.ndarray | None = None  # [N, 17, 2], in the mirrored 112 x 112 frame
    examples: list[Example] = field(default_factory=list)
    uncertain_side: list[str] | None = None  # paths that `--orient auto` left alone; None if it did not run


class NothingUsable(EarsweepError):
    def __init__(self, samples: Samples) -> None:
        self.skipped = samples.skipped
        path, reason = self.skipped[0]
        super().__init__(
            f"{samples.source}: no image can be used; the first is {path} ({reason}). "
            "Check the files. A manifest's relative paths start from its own folder."
        )


def pixel_bytes(count: int, size: Size) -> int:
    return count * prod(height_width(size)) * 3


def pixel_device(count: int, size: Size, device: torch.device) -> torch.device:
    """Return where to store the pixels: the compute device, or the host if they would crowd it."""
    needed = pixel_bytes(count, size)
    if needed <= free_memory(device) / 4:
        return device
    host = torch.device("cpu")
    if needed > (free := free_memory(host)):
        sizes = f"need {format_bytes(needed)} of memory, and {format_bytes(free)} is free"
        images = f"{count:,} images at {format_size(size)} px"
        raise EarsweepError(f"{images} {sizes}. Use a smaller --size, or fewer images.")
    return host


def empty_pixels(count: int, size: Size, device: torch.device) -> Tensor:
    """Allocate the pixels of a whole set, where `pixel_device` says."""
    where = pixel_device(count, size, device) if count else device
    return torch.empty(count, *height_width(size), 3, dtype=torch.uint8, device=where)


def stream_batch(network_batch: int) -> int:
    """Return the size of the stream's batches: a whole number of the network's."""
    return max(1, tuning.DECODE_BATCH // network_batch) * network_batch


@dataclass
class ReaderState:
    """What a `Reader` settles once, and shares with the copies that `replace` makes of it."""

    stream: Stream | None = None  # with the chosen decoder
    depth_is_checked: bool = False


@dataclass(frozen=True)
class Reader:
    """Reads a job's images. It chooses its decoder when it first reads."""

    decoder: str  # auto, dali or pillow
    device: torch.device
    strict: bool
    progress: Progress
    bit_depth: int | None = None  # in use in 16-bit images
    batch: int | None = None  # images, in place of `tuning.DECODE_BATCH`
    state: ReaderState = field(default_factory=ReaderState)

    def __post_init__(self) -> None:
        if (self.bit_depth or 0) > MAX_BITS:
            cause = f"images have at most {MAX_BITS} bits per colour"
            raise EarsweepError(f"--bit-depth {self.bit_depth}: {cause}. Give a number such as 12.")

    @property
    def chosen_decoder(self) -> str:
        return self.state.stream.decoder.name if self.state.stream else self.decoder

    def stream(
        self,
        samples: Samples,
        rows: Sequence[int] | np.ndarray,
        views: Sequence[View],
        crops: Crops | None = None,
    ) -> Iterator[Batch]:
        """Yield these rows in batches, on the device. With `strict`, raise once an image is unusable."""
        if not self.state.stream:
            size = self.batch or tuning.DECODE_BATCH
            decoder = choose_decoder(self.decoder, self.device, size, samples, views[0].size, self.bit_depth)
            self.state.stream = Stream(decoder, size, self.bit_depth)
        for batch in self.state.stream(samples, rows, views, crops):
            self.check(samples, batch.unusable)
            self._check_depth(samples, batch.peaks)
            yield batch

    def _check_depth(self, samples: Samples, peaks: Mapping[int, int]) -> None:
        """At the first 16-bit image that is dim, let the whole set decide whether it may be read."""
        if min(peaks.values(), default=DIM) < DIM and not self.state.depth_is_checked:
            self.require_depth(samples, peaks)

    def require_depth(self, samples: Samples, known: Mapping[int, int] | None = None) -> None:
        """Raise if the set needs a `--bit-depth`. The `known` peaks, by row, count if a sample has none.

        A job that claims its folder before it decodes calls this first, so that the folder stays free.
        """
        if self.bit_depth:
            return
        rows = evenly_spaced(len(samples), DEPTH_SAMPLE)
        found = map_ahead(_peak, (samples.files[row] for row in rows), torch.get_num_threads())
        peaks = {row: peak for row, peak in zip(rows, found, strict=True) if peak} or known or {}
        require_full_range({f"{samples.source}: {samples.paths[row]}": peak for row, peak in peaks.items()})
        self.state.depth_is_checked |= bool(peaks)

    def check(self, samples: Samples, unusable: dict[int, str]) -> None:
        """With `strict`, raise if an image is unusable."""
        _check_strict(samples, unusable, self.strict)

    def decode(self, samples: Samples, size: Size, on_host: bool = False) -> Pixels:
        """Decode all samples into one tensor."""
        return Decoding(self, samples, [size], on_host).finish(self.progress)[size]

    def map(
        self,
        work: Callable[[Tensor], Iterable[T]],
        samples: Samples,
        size: Size,
        unusable: dict[int, str],
        description: str,
        batch: int,
    ) -> Iterator[tuple[int, T]]:
        """Yield each usable row with its part of `work(pixels)`, keeping no pixels. Fill in `unusable`."""
        with self.progress.task(description, len(samples)) as advance:
            for each in self.stream(samples, range(len(samples)), [View(size)]):
                unusable |= each.unusable
                if each.pixels:
                    results = map_batches(work, each.pixels[View(size)], batch)
                    yield from zip(each.usable, chain.from_iterable(results), strict=True)
                advance(len(each.rows))

    def survey(self, samples: Samples, unusable: dict[int, str]) -> dict[int, ImageFacts]:
        """Decode every sample at its full size, and keep only its digest and size. Fill in `unusable`."""
        facts = {}
        images = zip(samples.files, map(samples.box, range(len(samples))), strict=True)
        found = map_ahead(partial(_facts, self.bit_depth), images, torch.get_num_threads())
        with self.progress.task("Decoding", len(samples)) as advance:
            for row, (result, peak) in enumerate(found):
                self._check_depth(samples, {row: peak} if peak else {})
                if isinstance(result, str):
                    unusable[row] = result
                else:
                    facts[row] = result
                self.check(samples, unusable)
                advance(1)
        return facts


class Decoding:
    """Decodes all samples into one tensor for each size, and reads each file once."""

    def __init__(
        self, reader: Reader, samples: Samples, sizes: Sequence[Size], on_host: bool = False
    ) -> None:
        self._reader = reader
        self._samples = samples
        device = torch.device("cpu") if on_host else reader.device
        # The last size has the first claim to the device's memory.
        room = {size: empty_pixels(len(samples), size, device) for size in dict.fromkeys(reversed(sizes))}
        self._values = {size: room[size] for size in sizes}
        self._unusable: dict[int, str] = {}
        self._counts: Iterator[int] | None = None

    def _fill(self) -> Generator[int, None, None]:
        """Yield the number of files in each batch, once its pixels are in place."""
        samples, filled = self._samples, 0
        for batch in self._reader.stream(samples, range(len(samples)), [*map(View, self._values)]):
            keep_digests(samples, batch)
            self._unusable |= batch.unusable
            for view, pixels in batch.pixels.items():
                self._values[view.size][filled : filled + len(pixels)] = pixels
            filled += len(batch.usable)
            yield len(batch.rows)

    @contextmanager
    def started(self) -> Iterator[None]:
        """Decode in a thread during the block. Its errors wait for `finish`, which belongs in the block."""
        with in_background(self._fill(), self._reader.device) as self._counts:
            yield

    def finish(self, progress: Progress) -> dict[Size, Pixels]:
        """Decode what is left, and hand over the usable samples' pixels in each size."""
        with progress.task("Decoding", len(self._samples)) as advance:
            for count in self._counts or self._fill():
                advance(count)
        usable = require_usable(self._samples, self._unusable, self._reader.strict)
        values, self._values = self._values, {}
        decoder = self._reader.chosen_decoder
        return {
            size: Pixels(usable, own[: len(usable)], decoder, mirrored=[]) for size, own in values.items()
        }


def keep_digests(samples: Samples, batch: Batch) -> None:
    """Note the readers' digests, so that `samples.fingerprint` need not read the files again."""
    for row, digest in zip(batch.rows, batch.digests, strict=True):
        samples.known_digests.setdefault(samples.paths[row], digest)


def _peak(file: File) -> int:
    with suppress(UnusableImage):  # the stream lists it
        return deep_peak(file)
    return 0


def _facts(bit_depth: int | None, sample: tuple[File, PixelBox | None]) -> tuple[ImageFacts | str, int]:
    """Return an image's facts or why it is unusable, and its `deep_peak` if no depth is given."""
    content = read_file(sample[0])
    try:
        image = read_crop(content, sample[1], bit_depth)
        peak = 0 if bit_depth else deep_peak(content)
    except UnusableImage as error:
        return str(error), 0
    return ImageFacts(fingerprint([np.asarray(image)]), *image.size), peak


def _check_strict(samples: Samples, unusable: dict[int, str], strict: bool) -> None:
    if strict and (unusable or samples.skipped):
        path, reason = samples.without(unusable).skipped[0]
        raise EarsweepError(f"{samples.source}: {path}: {reason}. Fix it, or leave out --strict to skip it.")


def require_usable(samples: Samples, unusable: dict[int, str], strict: bool) -> Samples:
    """Drop the unusable rows. Raise if no sample is left or, with `strict`, if any is dropped."""
    _check_strict(samples, unusable, strict)
    if len(unusable) == len(samples):
        raise NothingUsable(samples.without(unusable))
    return samples.without(unusable)
