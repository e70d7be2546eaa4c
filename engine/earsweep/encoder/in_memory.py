"""Embed a caller's paths, PIL images and arrays, by the same steps as the `embed` command."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from earsweep.core import tuning
from earsweep.core.caller import caller_independent
from earsweep.core.device import choose_device, current_device, explained_oom, move_module, synchronize
from earsweep.core.errors import EarsweepError
from earsweep.data.files import Content
from earsweep.data.samples import Samples
from earsweep.encoder.from_model import chosen_encoder
from earsweep.encoder.runner import Runner
from earsweep.imaging.depth import is_deep, require_full_range
from earsweep.imaging.image import Source, UnusableImage, deep_peak, read_image
from earsweep.imaging.pixels import stream_batch
from earsweep.pipeline.preprocess import Preprocessor
from earsweep.settings.encoding import EmbedSettings

_CHANNELS = (1, 3, 4)
_FORMS = "Give a path, a PIL image, or a uint8 array of [H, W], [H, W, 3] RGB or [H, W, 4] RGBA."


def _split_images(images: Any) -> Iterable[Any]:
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
    return [images] if single or not isinstance(images, Iterable) else images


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


def _unloaded_file(image: Image.Image) -> Content | None:
    """Return the file of a 16-bit colour image. Loading it would leave the caller's image with 8 bits."""
    file = getattr(image, "fp", None)
    if not (file and image.mode in ("RGB", "RGBA") and is_deep(image)) or image.tell():
        return None
    file.seek(0)
    return Content("", file.read())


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
        self._reading = threading.Lock()  # two calls may hold one PIL image, which loads on first use
        with self._exclusive():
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
            self._preprocessor.reader.state.depth_is_checked = True  # each call is checked as a whole
            if own.orient == "auto":
                self._preprocessor.orienter()
            synchronize(device)  # the first call may come on another CUDA stream

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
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

    def _named(self, images: Any, peaks: dict[str, int]) -> Iterator[tuple[str, Source]]:
        """Yield each image with its name, and fill in `peaks` for the 16-bit ones.

        Pixels are copied at once, since an iterator may yield one object again and again.
        """
        for number, image in enumerate(_split_images(images)):
            source = _source(image, number)
            name = f"images[{number}]" + (f", {source}" if isinstance(source, Path) else "")
            try:
                with self._reading:
                    if isinstance(source, Image.Image):
                        source = _unloaded_file(source) or source
                        if not self._bit_depth and (peak := deep_peak(source)):
                            peaks[name] = peak
                        source = read_image(source, self._bit_depth)
            except UnusableImage as error:
                raise _unusable(name, error) from error
            yield name, source

    def embed(self, images: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return [N, D] fp32 templates and their quality, or raise at the first image that cannot be used."""
        templates = [np.empty((0, self.encoder.record["values"]), np.float32)]
        quality = [np.empty(0, np.float32)]
        peaks: dict[str, int] = {}
        named = self._named(images, peaks)
        # The caller's iterator runs between turns: in the caller's modes, and free to use this encoder.
        while part := dict(islice(named, tuning.PART(self._device))):
            samples, sizes = self._samples(part), self.encoder.graph.sizes
            with self._exclusive():
                batches = self._preprocessor.batches(range(len(part)), sizes, samples=samples)
                for encoded in list(self._runner(batches)):  # a stream that is cut off loses its pipeline
                    batch = encoded.aligned.batch
                    if batch.unusable:
                        raise _unusable(*samples.without(batch.unusable).skipped[0])
                    peaks |= {samples.paths[row]: peak for row, peak in batch.peaks.items()}
                    templates.append(encoded.templates.copy())  # which frees the pinned memory
                    quality.append(encoded.quality.copy())
        require_full_range(peaks)
        return np.concatenate(templates), np.concatenate(quality)
