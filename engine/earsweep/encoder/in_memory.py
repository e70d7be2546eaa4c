"""Embed a caller's paths, PIL images and arrays, by the same steps as the `embed` command."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from PIL import Image

from earsweep.core import tuning
from earsweep.core.batches import prefetch_map, split_rows
from earsweep.core.device import use_device
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.data.samples import Samples
from earsweep.encoder.folder import EncoderFolder
from earsweep.imaging.image import Source, UnusableImage, read_image, warn_of_unused_bits
from earsweep.pipeline.preprocess import Part, Preprocessor
from earsweep.settings.encoding import EmbedSettings

_CHANNELS = (1, 3, 4)
_FORMS = "Give a path, a PIL image, or a uint8 array of [H, W], [H, W, 3] RGB or [H, W, 4] RGBA."


def _listed(images: Any) -> list[Any]:
    """Split what the caller gave into single images."""
    if isinstance(images, np.ndarray | torch.Tensor) and images.ndim > 1:
        shape = list(images.shape)
        if len(shape) == 2 or (len(shape) == 3 and shape[2] in _CHANNELS):
            return [images]
        if len(shape) == 3 and shape[0] in (3, 4):
            raise EarsweepError(
                f"An array of {shape} may be one image with its channels first, or {shape[0]} grey ones. "
                "Put the channels last, or give a list."
            )
    single = isinstance(images, str | bytes | PathLike) or getattr(images, "ndim", 1) == 0
    return [images] if single or not isinstance(images, Iterable) else list(images)


def _source(image: Any, number: int) -> Source:
    if isinstance(image, str | PathLike):
        return Path(image)
    if isinstance(image, Image.Image):
        return image
    array = image.cpu().numpy() if isinstance(image, torch.Tensor) and image.dtype == torch.uint8 else image
    if not isinstance(array, np.ndarray | torch.Tensor):
        raise EarsweepError(f"images[{number}]: is of type {type(image).__name__}. {_FORMS}")
    has_shape = array.ndim == 2 or (array.ndim == 3 and array.shape[2] in _CHANNELS)
    if not (isinstance(array, np.ndarray) and array.dtype == np.uint8 and has_shape and array.size):
        raise EarsweepError(f"images[{number}]: is {array.dtype} of {list(array.shape)}. {_FORMS}")
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _unusable(name: str, reason: object) -> EarsweepError:
    return EarsweepError(f"{name}: {reason}. Fix that image, or leave it out.")


class LoadedEncoder:
    """An encoder on its device, with the decoder and the orienter that all calls share."""

    def __init__(self, folder: str | PathLike[str], options: Mapping[str, Any]) -> None:
        # Only the settings that decide the pixels are used: nothing is read as DATA, or written.
        settings = EmbedSettings.parse({"encoder": folder, "data": ".", "out": "unused.npz", **options})
        self._folder = settings.encoder
        self._bit_depth = settings.bit_depth
        self._checks_range = settings.bit_depth is None
        self.encoder = encoder = EncoderFolder(settings.encoder).load(settings.model)
        own = encoder.preprocessing
        if own.align != "resize" or own.orient == "labels":
            flag = "--orient labels" if own.align == "resize" else f"--align {own.align}"
            raise EarsweepError(
                f"{self._folder}: was fitted with {flag}, which needs more than an image's pixels. "
                "Use `earsweep.embed`, which takes a manifest, masks and landmarks."
            )
        with use_device(settings.device) as device:
            self._device = device
            encoder.graph.to(device)
            self._preprocessor = Preprocessor(
                settings, self._samples({}), device, None, own, encoder.orienter
            )

    def _samples(self, sources: Mapping[str, Source]) -> Samples:
        files = cast(list[Path], list(sources.values()))  # the decoders take images in place of files
        return Samples(self._folder, "images", {"path": list(sources), "subject": [""] * len(files)}, files)

    def _decoded(self, images: Mapping[int, Any]) -> Part:
        sources = {number: _source(image, number) for number, image in images.items()}
        if self._checks_range:  # until it has warned once
            self._checks_range = not warn_of_unused_bits(list(sources.values()))
        named = {}
        for number, source in sources.items():
            name = f"images[{number}]" + (f", {source}" if isinstance(source, Path) else "")
            try:  # here, since the decoder's threads must not load one PIL image twice at once
                named[name] = source if isinstance(source, Path) else read_image(source, self._bit_depth)
            except UnusableImage as error:
                raise _unusable(name, error) from error
        preprocessor = self._preprocessor.for_samples(self._samples(named))
        part = self.encoder.read(preprocessor, range(len(named)), Progress())
        if part.samples.skipped:
            raise _unusable(*part.samples.skipped[0])
        return part

    def embed(self, images: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return [N, D] fp32 templates and their quality, or raise at the first image that cannot be used."""
        listed = _listed(images)
        templates = np.empty((len(listed), self.encoder.record["values"]), np.float32)
        quality = np.empty(len(listed), np.float32)
        with use_device(str(self._device)) as device:
            ranges = split_rows(range(len(listed)), tuning.PART(device))
            parts = prefetch_map(
                self._decoded, [{row: listed[row] for row in rows} for rows in ranges], device
            )
            for rows, part in zip(ranges, parts, strict=True):
                templates[rows], quality[rows] = self.encoder.graph.encode(part.pixels, device)
        return templates, quality
