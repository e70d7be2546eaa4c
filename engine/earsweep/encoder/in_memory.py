"""Embed a caller's paths, PIL images and arrays, by the same steps as the `embed` command."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from earsweep.core import tuning
from earsweep.core.batches import split_rows
from earsweep.core.device import (
    caller_independent,
    choose_device,
    current_device,
    explained_oom,
    move_module,
    synchronize,
)
from earsweep.core.errors import EarsweepError
from earsweep.data.samples import Samples
from earsweep.encoder.from_model import chosen_encoder
from earsweep.encoder.runner import Runner
from earsweep.imaging.image import Source, UnusableImage, read_image, value_ranges
from earsweep.imaging.pixels import stream_batch
from earsweep.pipeline.preprocess import Preprocessor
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


class _InMemory(list[Any]):
    """A call's files and images. Threads read them, so that a server gets no child processes."""

    suits_processes = False


class LoadedEncoder:
    """An encoder on its device, with the decoder and the orienter that all calls share. Calls take turns."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        # Only the settings that decide the templates are used: nothing is read as DATA, or written.
        settings = EmbedSettings.parse({"data": ".", "dry_run": True, **options})
        self._name = settings.encoder or Path("Encoder")
        self._bit_depth = settings.bit_depth
        self._device = device = choose_device(settings.device)
        self._lock = threading.Lock()
        with self._turn():
            self.encoder = encoder = chosen_encoder(settings)
            own = encoder.preprocessing
            if own.align != "resize" or own.orient == "labels":
                flag = "--orient labels" if own.align == "resize" else f"--align {own.align}"
                raise EarsweepError(
                    f"{settings.encoder or settings.model[0]}: was made with {flag}, which needs more than "
                    "an image's pixels. Use `earsweep.embed`, which takes a manifest, masks and landmarks."
                )
            batch = settings.batch or tuning.ENCODER_BATCH(device)
            graph = move_module(encoder.graph, device)
            self._runner = Runner(graph, device, settings.precision or "fp32", batch, fixed=False)
            self._preprocessor = Preprocessor(
                settings, self._samples({}), device, None, own, encoder.orienter, stream_batch(batch)
            )
            if own.orient == "auto":
                self._preprocessor.orienter()
            synchronize(device)  # the first call may come on another CUDA stream

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Work alone, in none of the caller's modes, and leave nothing queued on the CUDA stream."""
        with self._lock, caller_independent(), explained_oom(self._device), current_device(self._device):
            try:
                yield
            except BaseException:
                synchronize(self._device)
                raise

    def _samples(self, sources: Mapping[str, Source]) -> Samples:
        columns = {"path": list(sources), "subject": [""] * len(sources)}
        return Samples(self._name, "images", columns, _InMemory(sources.values()))

    def _named(self, images: Sequence[Any], rows: range) -> dict[str, Source]:
        named = {}
        for number in rows:
            source = _source(images[number], number)
            name = f"images[{number}]" + (f", {source}" if isinstance(source, Path) else "")
            try:  # here, since the readers' threads must not load one PIL image twice at once
                if isinstance(source, Image.Image):
                    self._preprocessor.reader.findings.ranges += value_ranges(source, self._bit_depth)
                    source = read_image(source, self._bit_depth)
            except UnusableImage as error:
                raise _unusable(name, error) from error
            named[name] = source
        return named

    def embed(self, images: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return [N, D] fp32 templates and their quality, or raise at the first image that cannot be used."""
        listed = _listed(images)
        templates = np.empty((len(listed), self.encoder.record["values"]), np.float32)
        quality = np.empty(len(listed), np.float32)
        with self._turn():
            for rows in split_rows(range(len(listed)), tuning.PART(self._device)):
                samples = self._samples(self._named(listed, rows))
                batches = self._preprocessor.batches(
                    range(len(rows)), self.encoder.graph.sizes, samples=samples
                )
                for encoded in list(self._runner(batches)):  # a stream that is cut off loses its pipeline
                    batch = encoded.aligned.batch
                    if batch.unusable:
                        raise _unusable(*samples.without(batch.unusable).skipped[0])
                    own = np.add(batch.rows, rows.start)
                    templates[own], quality[own] = encoded.templates, encoded.quality
        return templates, quality
