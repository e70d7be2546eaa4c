"""The DALI decoder: decode, crop, resize and mirror on the GPU, or on DALI's CPU operators."""

import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from nvidia.dali import Pipeline, backend, fn, types
from PIL import Image
from torch import Tensor

from earsweep.core import tuning
from earsweep.core.device import is_gpu, is_out_of_memory, release_cached_memory, synchronize, to_device
from earsweep.core.limits import size_error
from earsweep.core.size import Size, height_width
from earsweep.data.suffixes import RAW_SUFFIXES
from earsweep.imaging.decoder import WHOLE, Box, Decoded, PillowDecoder
from earsweep.imaging.depth import is_deep
from earsweep.imaging.image import Source, read_image, size_when_upright, upright_size

MAX_PIXELS = 4_000_000  # a whole batch is held at full size, so larger images go one by one to Pillow
_ENDINGS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82", "BMP": b""}


class _Request(NamedTuple):
    """One sample of each of the graph's inputs. DALI puts y first."""

    encoded: np.ndarray
    start: np.ndarray
    end: np.ndarray
    halfway: np.ndarray  # the size between the two resizes
    size: np.ndarray
    mirror: np.ndarray


def _request(data: bytes, size: Size, mirror: bool, box: Box) -> _Request | None:
    """Build the inputs for one file, or return None if DALI may read it differently from Pillow.

    DALI silently pads a truncated JPEG with grey, so a file must end with its format's end marker.
    """
    with Image.open(io.BytesIO(data), formats=tuple(_ENDINGS)) as image:
        opaque_bytes = image.mode in ("RGB", "L") and not (image.has_transparency_data or is_deep(image))
        plain = opaque_bytes and image.width * image.height <= MAX_PIXELS
        if not (plain and data.endswith(_ENDINGS[image.format or ""]) and min(box) >= 0 and max(box) <= 1):
            return None
        width, height = size_when_upright(image)
    # Pillow resizes one axis, rounds to 8 bits, then the other; rows first if they shrink twice as much.
    # The rounding is enough to move an EER by 0.003, so it is repeated here.
    rows, columns = height_width(size)
    halfway = (rows, width) if height - rows > max(0, 2 * (width - columns)) else (height, columns)
    numbers = (box[1::-1], box[:1:-1], halfway if box == WHOLE else (rows, columns), (rows, columns))
    start, end, between, final = np.array(numbers, np.float32)
    return _Request(np.frombuffer(data, np.uint8), start, end, between, final, np.array(mirror, np.int32))


def graph(on_gpu: bool) -> Any:
    """Define the pipeline and return its output node. Operators after a `mixed` decoder run on the GPU."""

    def resize(images: Any, **options: Any) -> Any:
        exact: Any = fn.resize(
            images, interp_type=types.INTERP_LINEAR, antialias=True, dtype=types.FLOAT, **options
        )
        return fn.cast(exact + 1e-3, dtype=types.UINT8)  # a half rounds up, as in Pillow

    names = ("start", "end", "halfway", "size")
    start, end, halfway, size = (fn.external_source(name=name, dtype=types.FLOAT, ndim=1) for name in names)
    images = fn.decoders.image(
        fn.external_source(name="encoded", dtype=types.UINT8, ndim=1),
        device="mixed" if on_gpu else "cpu",
        output_type=types.RGB,
        jpeg_fancy_upsampling=True,  # as libjpeg does; the GPU's default differs
    )
    images = resize(images, size=halfway, roi_start=start, roi_end=end, roi_relative=True)
    images = resize(images, size=size)
    return fn.flip(images, horizontal=fn.external_source(name="mirror", dtype=types.INT32, ndim=0))


def free_pool() -> None:
    """Release DALI's unused memory."""
    backend.ReleaseUnusedMemory()  # type: ignore[attr-defined]


class DaliPipeline:
    """One pipeline for a whole job. Building it is slow, so the output size is one of its inputs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pipeline: Pipeline | None = None
        # A DALI that decodes nothing must fail here, and not hand every file to Pillow in silence.
        Image.new("RGB", (32, 32)).save(probe := io.BytesIO(), "JPEG")
        request = _request(probe.getvalue(), 16, False, WHOLE)
        assert request
        self.run([request])

    def _build(self) -> Pipeline:
        on_gpu = is_gpu(self._device)
        pipeline = Pipeline(
            batch_size=tuning.DECODE_BATCH,
            num_threads=torch.get_num_threads(),
            device_id=self._device.index if on_gpu else None,  # with None, DALI needs no driver
            prefetch_queue_depth=1,
        )
        with pipeline:
            pipeline.set_outputs(graph(on_gpu))
        pipeline.build()
        return pipeline

    def run(self, requests: Sequence[_Request]) -> Tensor:
        """Decode a batch to [B, H, W, 3]. One bad file fails the whole batch, often without being named."""
        pipeline = self._pipeline or self._build()
        self._pipeline = None  # restored on success: a failed pipeline cannot run again
        for name, values in zip(_Request._fields, zip(*requests, strict=True), strict=True):
            pipeline.feed_input(name, list(values) if name == "encoded" else np.stack(values))
        (images,) = pipeline.run()
        self._pipeline = pipeline
        pixels = torch.stack([torch.from_dlpack(images[row]) for row in range(len(requests))])
        synchronize(self._device)  # DALI may reuse the images' memory as soon as they are dropped
        return pixels


class DaliDecoder:
    """Decodes with DALI. Files that it cannot read go to Pillow, so both decoders skip the same files."""

    name = "dali"

    def __init__(
        self,
        size: Size,
        device: torch.device,
        bit_depth: int | None = None,
        pipeline: DaliPipeline | None = None,
    ) -> None:
        self.size = size
        self.bit_depth = bit_depth
        self.pillow_fallbacks = 0  # files that went to Pillow
        self._device = device
        self._pipeline = pipeline or DaliPipeline(device)

    def resized(self, size: Size) -> "DaliDecoder":
        return DaliDecoder(size, self._device, self.bit_depth, self._pipeline)

    def _run(self, requests: Sequence[_Request]) -> Tensor | None:
        """Decode a batch, or return None if a file is bad or a smaller batch may fit into memory."""
        try:
            return self._pipeline.run(requests)
        except (RuntimeError, ValueError, MemoryError) as error:
            if not is_out_of_memory(error):
                return None
            if len(requests) == 1:
                raise
        release_cached_memory()
        return None

    def _fill(self, pixels: Tensor, rows: Sequence[int], make: Callable[[int], _Request | None]) -> list[int]:
        """Decode these rows into `pixels`, and return the rows that failed."""

        def attempt(row: int) -> _Request | None:
            with suppress(Exception):  # the Pillow decoder will hit the same error, and report it
                return make(row)
            return None

        requests = {row: found for row in rows if (found := attempt(row))}
        rest = [row for row in rows if row not in requests]
        groups = [list(requests)] if requests else []
        while groups:  # halve a failed group until the bad files stand alone
            group = groups.pop()
            if (images := self._run([requests[row] for row in group])) is not None:
                pixels.index_copy_(0, to_device(np.array(group), self._device), images)
            elif len(group) == 1:
                rest += group
            else:
                groups += [group[: len(group) // 2], group[len(group) // 2 :]]
        return rest

    def decode(self, files: Sequence[Source], mirror: Sequence[bool], boxes: Sequence[Box] = ()) -> Decoded:
        pixels = torch.zeros(len(files), *height_width(self.size), 3, dtype=torch.uint8, device=self._device)
        boxes = boxes or [WHOLE] * len(files)

        def from_file(row: int) -> _Request | None:
            file = files[row]
            if not isinstance(file, Path) or file.suffix.lower() in RAW_SUFFIXES:
                return None
            small = not size_error(file, 4 * MAX_PIXELS)
            return _request(file.read_bytes(), self.size, mirror[row], boxes[row]) if small else None

        def through_pillow(row: int) -> _Request | None:
            """Decode with Pillow but resize with DALI, so that the pixels do not depend on the format."""
            if prod(upright_size(files[row])) > MAX_PIXELS:
                return None
            read_image(files[row], self.bit_depth).save(plain := io.BytesIO(), "BMP")
            return _request(plain.getvalue(), self.size, mirror[row], boxes[row])

        rest = self._fill(pixels, range(len(files)), from_file)
        self.pillow_fallbacks += len(rest)
        if not (rest := self._fill(pixels, rest, through_pillow)):
            return Decoded(pixels, {})
        pillow = PillowDecoder(self.size, self.bit_depth)
        others = pillow.decode([files[r] for r in rest], [mirror[r] for r in rest], [boxes[r] for r in rest])
        pixels[rest] = others.pixels.to(self._device)
        return Decoded(pixels, {rest[row]: reason for row, reason in others.unusable.items()})
