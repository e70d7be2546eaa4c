"""`extract`: raw activations into a Zarr store."""

import logging
import shutil
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import numpy as np
from torch import Tensor

from earsweep.core.device import hardware, using
from earsweep.core.errors import EarsweepError
from earsweep.core.memory import format_bytes
from earsweep.core.progress import Advance, Progress, ignore
from earsweep.core.timing import Stopwatch, best_seconds
from earsweep.core.version import versions
from earsweep.features.layer import Layer, LayerSource
from earsweep.jobs.inputs import ImageInput
from earsweep.jobs.plan import LIVE_TENSORS, batch_size
from earsweep.jobs.results import Estimate, ExtractResult
from earsweep.jobs.settings.sweeping import ExtractSettings
from earsweep.store.features import FeatureStore
from earsweep.store.fingerprint import fingerprint

log = logging.getLogger(__name__)

STORED = {"fp32": "float32", "fp16": "float16"}
WRITERS = 4


def extract(settings: ExtractSettings, progress: Progress) -> ExtractResult | Estimate:
    with using(settings.device) as device:
        watch = Stopwatch(device)
        with watch.stage("setup"):
            inputs = ImageInput(settings, device)
            layers, dtype, budget = inputs.layers, STORED[inputs.identity["precision"]], inputs.budget()
            row_bytes = sum(layer.values for layer in layers) * np.dtype(dtype).itemsize
            per_image = 2 * row_bytes + LIVE_TENSORS * inputs.largest * 4  # a copy, and Zarr's of it
            batch = batch_size(per_image, budget, device.type)
            store = FeatureStore(settings.out) if settings.out else None
            earlier = store.earlier(inputs.identity, settings.overwrite) if store else {}

        if settings.dry_run or store is None:
            opened, preparing = inputs.sample(256)
            count, images = min(batch, len(opened.samples)), len(inputs.samples)
            capture = best_seconds(lambda: write_scratch(opened.source, layers, dtype, count, count), device)
            seconds = {**preparing, "capture": capture / count * images}
            return Estimate(
                images=images,
                layers=len(layers),
                rows=0,
                pairs=0,
                passes=1,
                split_rows=0,
                batch=batch,
                memory_budget=budget,
                memory_peak=batch * per_image,
                memory_pixels=inputs.pixel_bytes,
                disk=row_bytes * images,
                seconds=seconds | {"total": sum(seconds.values())},
            )

        with watch.stage("decode"):
            opened = inputs.open(progress, earlier)
        samples, count = opened.samples, len(opened.samples)
        identity = inputs.identity | {"samples_fingerprint": fingerprint([dict(samples.columns)])}
        with store.claim(identity, settings.overwrite):
            store.update(complete=False, mirrored=opened.mirrored, fallbacks=opened.fallbacks)
            store.save_columns(samples.columns)
            sound = {}
            with watch.stage("check"), progress.task("Checking", len(layers)) as advance:
                for layer in layers:
                    sound[layer] = store.prepare_layer(layer.name, (count, *layer.shape), dtype, batch)
                    advance(1)
            reused = int(np.all(list(sound.values()), axis=0).sum())
            if reused:
                log.info("Resuming: %d finished images are reused.", reused)
            missing = sum(layer.values * int((~rows).sum()) for layer, rows in sound.items())
            _require_space(store.path, missing * np.dtype(dtype).itemsize)

            with watch.stage("capture"), progress.task("Extracting", count - reused) as advance:
                write_layers(opened.source, store, sound, batch, advance)
            store.update(
                layers=[asdict(layer) for layer in inputs.known],
                skipped=samples.skipped,
                filtered=sorted(samples.filtered),
                decoder=opened.decoder,
                versions=versions(),
                hardware=hardware(device),
                images_reused=reused,
                complete=True,
            )
    names = [layer.name for layer in layers]
    return ExtractResult(
        store.path, names, count, reused, [*samples.skipped], row_bytes * count, watch.seconds()
    )


def _require_space(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise EarsweepError(
            f"{folder}: the disk would be full: the store needs {format_bytes(needed)} more, and "
            f"{format_bytes(free)} is free. Free some space, or use `sweep`, which needs no store."
        )


def write_layers(
    source: LayerSource,
    store: FeatureStore,
    sound: dict[Layer, np.ndarray],
    batch: int,
    advance: Advance = ignore,
) -> None:
    """Compute the rows that are not yet sound. Threads write one batch while the next is computed."""
    count = len(next(iter(sound.values())))
    writes: dict[Layer, Future[None]] = {}

    def write(layer: Layer, start: int, values: np.ndarray) -> None:
        if not np.isfinite(values).all():
            raise EarsweepError(
                f"Layer `{layer.name}` holds NaN or infinite values. "
                "Use --precision fp32, or leave the layer out with --layers."
            )
        store.write(layer.name, start, values)

    def keep(layer: Layer, start: int, activations: Tensor) -> None:
        # One write per layer at a time: that bounds memory, and two batches may share a chunk.
        if layer in writes:
            writes[layer].result()
        copy = activations.new_empty(activations.shape, device="cpu").copy_(activations)
        writes[layer] = pool.submit(write, layer, start, copy.numpy())

    with ThreadPoolExecutor(WRITERS) as pool:
        for start in range(0, count, batch):
            rows = np.arange(start, min(start + batch, count))
            if layers := [layer for layer in sound if not sound[layer][rows].all()]:
                source.feed(layers, rows, start, keep)
                advance(int((~np.all([sound[layer][rows] for layer in layers], axis=0)).sum()))
        for pending in writes.values():
            pending.result()


def write_scratch(source: LayerSource, layers: Sequence[Layer], dtype: str, count: int, batch: int) -> None:
    """Write the first `count` samples to a store that is thrown away, to be timed."""
    with tempfile.TemporaryDirectory() as folder:
        store = FeatureStore(Path(folder))
        sound = {
            layer: store.prepare_layer(layer.name, (count, *layer.shape), dtype, batch) for layer in layers
        }
        write_layers(source, store, sound, batch)
