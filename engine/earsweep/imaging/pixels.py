"""Choose a decoder, and decode a whole set once."""

import logging
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from earsweep.core import tuning
from earsweep.core.batches import map_batches
from earsweep.core.device import free_memory, to_device
from earsweep.core.driver import dali_extra
from earsweep.core.errors import EarsweepError, first_line, missing_extra
from earsweep.core.memory import format_bytes
from earsweep.core.progress import Progress
from earsweep.core.size import Size, format_size, height_width
from earsweep.data.samples import Samples, evenly_spaced
from earsweep.imaging.decoder import Box, Decoded, Decoder, PillowDecoder, map_usable
from earsweep.imaging.depth import MAX_BITS
from earsweep.imaging.image import read_image, warn_of_unused_bits
from earsweep.store.fingerprint import fingerprint

if TYPE_CHECKING:
    from earsweep.imaging.dali import DaliDecoder

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_DISAGREEMENT = 1.0  # grey levels, on average over an image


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
    values: Tensor  # [N, H, W, 3] uint8, row for row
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


def dali_decoder(size: Size, device: torch.device, bit_depth: int | None = None) -> "DaliDecoder":
    """Start a DALI decoder, or raise an error that says why it cannot start."""
    try:
        from earsweep.imaging.dali import DaliDecoder

        return DaliDecoder(size, device, bit_depth)
    except ModuleNotFoundError as error:
        raise missing_extra("DALI", dali_extra(torch.version.cuda)) from error
    except (ImportError, RuntimeError) as error:
        raise EarsweepError(f"DALI does not start ({first_line(error)}). Use --decoder pillow.") from error


def disagreement(decoder: Decoder, files: Sequence[Path]) -> float:
    """Return the largest mean difference from Pillow on any of the files, in grey levels."""
    mirror = [row % 2 == 1 for row in range(len(files))]
    ours = decoder.decode(files, mirror)
    theirs = PillowDecoder(decoder.size, decoder.bit_depth).decode(files, mirror)
    if ours.unusable.keys() != theirs.unusable.keys():
        return 255.0
    usable = [row for row in range(len(files)) if row not in ours.unusable]
    gaps = (ours.pixels.cpu()[usable].float() - theirs.pixels[usable]).abs().mean((1, 2, 3))
    return max(gaps.tolist(), default=0.0)


def choose_decoder(
    name: str, size: Size, device: torch.device, files: Sequence[Path], bit_depth: int | None = None
) -> Decoder:
    """Return the named decoder. `auto` is DALI on a GPU if it matches Pillow on some files, else Pillow."""
    if name == "dali":
        return dali_decoder(size, device, bit_depth)
    if name == "auto" and tuning.DEFAULT_DECODER(device) == "dali":
        try:
            decoder = dali_decoder(size, device, bit_depth)
            gap = disagreement(decoder, [files[row] for row in evenly_spaced(len(files), 32)])
            if gap <= MAX_DISAGREEMENT:
                return decoder
            log.warning("Decoding with Pillow: DALI differs from it by %.1f grey levels here.", gap)
        except Exception as error:  # whatever is wrong with DALI, Pillow can do the job
            log.warning("Decoding with Pillow: %s.", first_line(error))
    return PillowDecoder(size, bit_depth)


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


@dataclass(frozen=True)
class Reader:
    """Reads a job's images. The decoder is chosen once, and copies made by `replace` share it."""

    decoder: str  # auto, dali or pillow
    device: torch.device
    strict: bool
    progress: Progress
    bit_depth: int | None = None  # in use in 16-bit images
    _chosen: list[Decoder] = field(default_factory=list)

    def __post_init__(self) -> None:
        if (self.bit_depth or 0) > MAX_BITS:
            cause = f"images have at most {MAX_BITS} bits per colour"
            raise EarsweepError(f"--bit-depth {self.bit_depth}: {cause}. Give a number such as 12.")

    def check_range(self, samples: Samples) -> None:
        """Warn if the images seem to need a `--bit-depth` that is not given."""
        if self.bit_depth is None:
            warn_of_unused_bits(samples.files)

    def _decoder(self, samples: Samples, size: Size) -> Decoder:
        if not self._chosen:
            self._chosen.append(
                choose_decoder(self.decoder, size, self.device, samples.files, self.bit_depth)
            )
        return self._chosen[0].resized(size)

    def decode(
        self,
        samples: Samples,
        size: Size,
        mirrored: Container[str] = (),
        boxes: Mapping[str, Box] | None = None,
    ) -> Pixels:
        """Decode all samples into one tensor. `boxes` has the crop of each path."""
        decoder = self._decoder(samples, size)
        device = pixel_device(len(samples), size, self.device)
        pixels = torch.empty(len(samples), *height_width(size), 3, dtype=torch.uint8, device=device)
        unusable: dict[int, str] = {}

        def decode_batch(rows: range) -> Tensor:
            mirror = [samples.paths[row] in mirrored for row in rows]
            crops = [boxes[samples.paths[row]] for row in rows] if boxes else []
            batch = decoder.decode([samples.files[row] for row in rows], mirror, crops)
            return to_device(_drop_unusable(rows, batch, unusable)[1], pixels.device)

        filled = 0
        for usable in self._batches(decode_batch, samples, unusable, "Decoding"):
            pixels[filled : filled + len(usable)] = usable
            filled += len(usable)
        samples = require_usable(samples, unusable, self.strict)
        mirrored_paths = [path for path in samples.paths if path in mirrored]
        return Pixels(samples, pixels[:filled], decoder.name, mirrored_paths)

    def map(
        self,
        work: Callable[[Tensor], Iterable[T]],
        samples: Samples,
        size: Size,
        unusable: dict[int, str],
        description: str,
        batch: int = 64,
    ) -> Iterator[tuple[int, T]]:
        """Yield each usable row with its part of `work(pixels)`, keeping no pixels. Fill in `unusable`."""
        decoder = self._decoder(samples, size)

        def run(rows: range) -> list[tuple[int, T]]:
            decoded = decoder.decode([samples.files[row] for row in rows], [False] * len(rows))
            usable, pixels = _drop_unusable(rows, decoded, unusable)
            return list(zip(usable, work(pixels), strict=True)) if usable else []

        return chain.from_iterable(self._batches(run, samples, unusable, description, batch))

    def survey(self, samples: Samples, unusable: dict[int, str]) -> dict[int, ImageFacts]:
        """Decode every file, and keep only its digest and size. Fill in `unusable`."""

        def facts(row: int) -> ImageFacts:
            image = read_image(samples.files[row], self.bit_depth)
            return ImageFacts(fingerprint([np.asarray(image)]), *image.size)

        batches = self._batches(lambda rows: map_usable(facts, rows, unusable), samples, unusable, "Decoding")
        return {row: found for batch in batches for row, found in batch.items()}

    def _batches(
        self,
        work: Callable[[range], T],
        samples: Samples,
        unusable: dict[int, str],
        description: str,
        size: int = 0,
    ) -> Iterator[T]:
        """Run `map_batches` with a progress bar. With `strict`, raise once an image is unusable."""
        with self.progress.task(description, len(samples)) as advance:
            for result in map_batches(work, range(len(samples)), size or tuning.DECODE_BATCH, advance):
                yield result
                if self.strict:
                    _raise_if_skipped(samples, unusable)


def _drop_unusable(rows: range, batch: Decoded, unusable: dict[int, str]) -> tuple[list[int], Tensor]:
    """Add a batch's failures to `unusable`, and return its other rows with their pixels."""
    unusable |= {rows[index]: reason for index, reason in batch.unusable.items()}
    good = [index for index in range(len(rows)) if index not in batch.unusable]
    return [rows[index] for index in good], batch.pixels[good] if batch.unusable else batch.pixels


def _raise_if_skipped(samples: Samples, unusable: dict[int, str]) -> None:
    if unusable or samples.skipped:
        path, reason = samples.without(unusable).skipped[0]
        raise EarsweepError(f"{samples.source}: {path}: {reason}. Fix it, or leave out --strict to skip it.")


def require_usable(samples: Samples, unusable: dict[int, str], strict: bool) -> Samples:
    """Drop the unusable rows. Raise if no sample is left or, with `strict`, if any is dropped."""
    if strict:
        _raise_if_skipped(samples, unusable)
    if len(unusable) == len(samples):
        raise NothingUsable(samples.without(unusable))
    return samples.without(unusable)
