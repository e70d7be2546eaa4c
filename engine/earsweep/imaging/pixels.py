"""Choose a decoder, and decode a whole set once."""

import logging
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from earsweep.core.device import free_memory, to_device
from earsweep.core.driver import dali_extra
from earsweep.core.errors import EarsweepError, first_line, missing_extra
from earsweep.core.memory import format_bytes
from earsweep.core.progress import Progress
from earsweep.data.samples import Samples, evenly_spaced
from earsweep.imaging.decoder import BATCH, Box, Decoded, Decoder, PillowDecoder, map_usable
from earsweep.imaging.image import read_image
from earsweep.store.fingerprint import fingerprint

if TYPE_CHECKING:
    from earsweep.imaging.dali import DaliDecoder

log = logging.getLogger(__name__)

MAX_DISAGREEMENT = 1.0  # grey levels, on average over an image


class ImageFacts(NamedTuple):
    digest: str  # of the pixels
    width: int
    height: int


class NothingUsable(EarsweepError):
    def __init__(self, samples: Samples) -> None:
        self.skipped = samples.skipped
        super().__init__(
            f"{samples.source}: no image can be used; "
            f"the first is {self.skipped[0].path} ({self.skipped[0].reason}). "
            "Check the files. A manifest's relative paths start from its own folder."
        )


def dali_decoder(size: int, device: torch.device) -> "DaliDecoder":
    try:
        from earsweep.imaging.dali import DaliDecoder

        return DaliDecoder(size, device)
    except ModuleNotFoundError as error:
        raise missing_extra("DALI", dali_extra(torch.version.cuda)) from error
    except (ImportError, RuntimeError) as error:
        raise EarsweepError(f"DALI does not start ({first_line(error)}). Use --decoder pillow.") from error


def disagreement(decoder: Decoder, files: Sequence[Path]) -> float:
    """The largest mean difference from Pillow on any of the files, in grey levels."""
    mirror = [row % 2 == 1 for row in range(len(files))]
    ours, theirs = decoder.decode(files, mirror), PillowDecoder(decoder.size).decode(files, mirror)
    if ours.unusable.keys() != theirs.unusable.keys():
        return 255.0
    usable = [row for row in range(len(files)) if row not in ours.unusable]
    gaps = (ours.pixels.cpu()[usable].float() - theirs.pixels[usable]).abs().mean((1, 2, 3))
    return max(gaps.tolist(), default=0.0)


def choose_decoder(name: str, size: int, device: torch.device, files: Sequence[Path]) -> Decoder:
    """`auto` is DALI on a GPU, if it agrees with Pillow on a spread of the files, and Pillow otherwise."""
    if name == "dali":
        return dali_decoder(size, device)
    if name == "auto" and device.type == "cuda":
        try:
            decoder = dali_decoder(size, device)
            gap = disagreement(decoder, [files[row] for row in evenly_spaced(len(files), 32)])
            if gap <= MAX_DISAGREEMENT:
                return decoder
            log.warning("Decoding with Pillow: DALI differs from it by %.1f grey levels here.", gap)
        except Exception as error:  # whatever is wrong with DALI, Pillow can do the job
            log.warning("Decoding with Pillow: %s.", first_line(error))
    return PillowDecoder(size)


def pixel_bytes(count: int, size: int) -> int:
    return count * size * size * 3


def pixel_device(count: int, size: int, device: torch.device) -> torch.device:
    """Pixels stay on the compute device unless they would crowd out the templates."""
    needed = pixel_bytes(count, size)
    if needed <= free_memory(device) / 4:
        return device
    host = torch.device("cpu")
    if needed > (free := free_memory(host)):
        raise EarsweepError(
            f"{count:,} images at {size} px need {format_bytes(needed)} of memory, and "
            f"{format_bytes(free)} is free. Use a smaller --size, or fewer images."
        )
    return host


@dataclass(frozen=True)
class Reader:
    """How a job reads its images. The decoder is chosen once, and copies made by `replace` share it."""

    decoder: str  # auto, dali or pillow
    device: torch.device
    strict: bool
    progress: Progress
    _chosen: list[Decoder] = field(default_factory=list)

    def _decoder(self, samples: Samples, size: int) -> Decoder:
        if not self._chosen:
            self._chosen.append(choose_decoder(self.decoder, size, self.device, samples.files))
        return self._chosen[0].resized(size)

    def decode(
        self,
        samples: Samples,
        size: int,
        mirrored: Container[str] = (),
        boxes: Mapping[str, Box] | None = None,
    ) -> tuple[Samples, Tensor, str]:
        """The usable samples, their pixels as [N, S, S, 3] uint8, and the decoder's name."""
        decoder, count = self._decoder(samples, size), len(samples)
        pixels = torch.empty(
            count, size, size, 3, dtype=torch.uint8, device=pixel_device(count, size, self.device)
        )
        unusable: dict[int, str] = {}
        filled = 0
        for rows in self._batches(samples, range(count), BATCH, unusable, "Decoding"):
            mirror = [samples.paths[row] in mirrored for row in rows]
            crops = [boxes[samples.paths[row]] for row in rows] if boxes else []
            batch = decoder.decode([samples.files[row] for row in rows], mirror, crops)
            _, usable = _sorted_out(rows, batch, unusable)
            pixels[filled : filled + len(usable)] = to_device(usable, pixels.device)
            filled += len(usable)
        return require_usable(samples, unusable, self.strict), pixels[:filled], decoder.name

    def stream(
        self,
        samples: Samples,
        size: int,
        unusable: dict[int, str],
        description: str,
        rows: Sequence[int] | None = None,
        batch: int = 64,
    ) -> Iterator[tuple[list[int], Tensor]]:
        """The usable rows of each batch with their pixels, keeping nothing. The others go to `unusable`."""
        decoder = self._decoder(samples, size)
        for part in self._batches(
            samples, range(len(samples)) if rows is None else rows, batch, unusable, description
        ):
            decoded = decoder.decode([samples.files[row] for row in part], [False] * len(part))
            usable, pixels = _sorted_out(part, decoded, unusable)
            if usable:
                yield usable, pixels

    def survey(self, samples: Samples, unusable: dict[int, str]) -> dict[int, ImageFacts]:
        """Decode every file, and keep nothing but these facts. The unusable rows go to `unusable`."""

        def look(row: int) -> ImageFacts:
            image = read_image(samples.files[row])
            return ImageFacts(fingerprint([np.asarray(image)]), *image.size)

        batches = self._batches(samples, range(len(samples)), BATCH, unusable, "Decoding")
        return {row: found for rows in batches for row, found in map_usable(look, rows, unusable).items()}

    def _batches(
        self, samples: Samples, rows: Sequence[int], batch: int, unusable: dict[int, str], description: str
    ) -> Iterator[Sequence[int]]:
        """With `strict`, stops once the caller has put anything in `unusable`."""
        with self.progress.task(description, len(rows)) as advance:
            for start in range(0, len(rows), batch):
                yield rows[start : start + batch]
                if self.strict:
                    _refuse_any(samples, unusable)
                advance(len(rows[start : start + batch]))


def _sorted_out(rows: Sequence[int], batch: Decoded, unusable: dict[int, str]) -> tuple[list[int], Tensor]:
    unusable |= {rows[index]: reason for index, reason in batch.unusable.items()}
    good = [index for index in range(len(rows)) if index not in batch.unusable]
    return [rows[index] for index in good], batch.pixels[good] if batch.unusable else batch.pixels


def _refuse_any(samples: Samples, unusable: dict[int, str]) -> None:
    if unusable or samples.skipped:
        path, reason = samples.without(unusable).skipped[0]
        raise EarsweepError(f"{samples.source}: {path}: {reason}. Mend it, or leave out --strict to skip it.")


def require_usable(samples: Samples, unusable: dict[int, str], strict: bool) -> Samples:
    """The samples without the unusable rows. Raises if none is left, or with `strict` if any is lost."""
    if strict:
        _refuse_any(samples, unusable)
    if len(unusable) == len(samples):
        raise NothingUsable(samples.without(unusable))
    return samples.without(unusable)
