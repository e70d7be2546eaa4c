"""`extract`: raw activations into a Zarr store."""

import logging
import shutil
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from earsweep.core.device import hardware, retry_on_oom, use_device
from earsweep.core.errors import EarsweepError
from earsweep.core.memory import format_bytes
from earsweep.core.progress import Advance, Progress, ignore
from earsweep.core.timing import Stopwatch, best_seconds
from earsweep.core.version import versions
from earsweep.features.capture import one_pass
from earsweep.features.layer import Layer, LayerSource
from earsweep.jobs.results import Estimate, ExtractResult
from earsweep.pipeline.cluster import Workers, cluster
from earsweep.pipeline.inputs import ImageInput, LoadedInput
from earsweep.settings.sweeping import ExtractSettings
from earsweep.store.features import FeatureStore
from earsweep.store.fingerprint import fingerprint
from earsweep.sweeping.cost import seconds_to_start, total_memory
from earsweep.sweeping.plan import LIVE_TENSORS, MAX_BATCH, batch_size

log = logging.getLogger(__name__)

STORED = {"fp32": "float32", "tf32": "float32", "fp16": "float16"}
WRITERS = 4


def extract(settings: ExtractSettings, progress: Progress) -> ExtractResult | Estimate:
    with use_device(settings.device) as device:
        watch = Stopwatch(device)
        with watch.stage("setup"):
            inputs = ImageInput(settings, device)
            layers, dtype, budget = inputs.layers, STORED[inputs.identity["precision"]], inputs.budget()
            row_bytes, per_image, batch = (
                _row_bytes(inputs),
                _per_image(inputs),
                _batch(inputs, budget, device),
            )
            store = FeatureStore(settings.out) if settings.out else None
            earlier = store.earlier(inputs.identity, settings.overwrite) if store else {}

        if settings.dry_run or store is None:
            start, total = (
                seconds_to_start(watch),
                total_memory(batch * per_image + inputs.pixel_bytes, device),
            )
            loaded, preparing = inputs.sample(256)
            count, images = min(batch, len(loaded.samples)), len(inputs.samples)
            capture = best_seconds(lambda: write_scratch(loaded.source, layers, dtype, count, count), device)
            seconds = {"start": start, **preparing, "capture": capture / count * images}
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
                memory_total=total,
                disk=row_bytes * images,
                seconds=seconds | {"total": sum(seconds.values())},
            )

        with watch.stage("decode"):
            loaded = inputs.open(progress, earlier)
        samples, count = loaded.samples, len(loaded.samples)
        identity = inputs.identity | {"samples_fingerprint": fingerprint([dict(samples.columns)])}
        with store.claim(identity, settings.overwrite):
            store.update(complete=False, mirrored=loaded.mirrored, fallbacks=loaded.fallbacks)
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

            with (
                watch.stage("capture"),
                progress.task("Extracting", count - reused) as advance,
                cluster(settings, needed=reused < count) as workers,
            ):
                if workers:
                    memory = settings.memory or workers.share(budget, inputs.pixel_bytes)
                    own = replace(inputs.preprocessor.settled(settings), memory=memory)
                    _write_on(workers, own, loaded, store, sound, advance)
                else:
                    retry_on_oom(
                        lambda size: write_layers(loaded.source, store, sound, size, advance),
                        batch,
                        2,
                        "batch",
                    )
            store.update(
                layers=[asdict(layer) for layer in inputs.known],
                skipped=samples.skipped,
                filtered=sorted(samples.filtered),
                decoder=loaded.decoder,
                versions=versions(),
                hardware=hardware(device),
                images_reused=reused,
                complete=True,
            )
    names = [layer.name for layer in layers]
    return ExtractResult(
        store.path, names, count, reused, [*samples.skipped], row_bytes * count, watch.seconds()
    )


def _set_up(
    made: tuple[str, list[str]], settings: ExtractSettings, device: torch.device
) -> Callable[..., None]:
    inputs = ImageInput(settings, device)
    source = inputs.open_as(made).source
    batch = _batch(inputs, inputs.budget(), device)
    assert settings.out
    store = FeatureStore(settings.out)
    return lambda sound: retry_on_oom(
        lambda size: write_layers(source, store, sound, size), batch, 2, "batch"
    )


def _write_share(write: Callable[..., None], share: tuple[range, dict[Layer, np.ndarray], int]) -> None:
    rows, sound, count = share
    write(
        {
            layer: np.r_[np.ones(rows.start, bool), own, np.ones(count - rows.stop, bool)]
            for layer, own in sound.items()
        }
    )


def _write_on(
    workers: Workers,
    settings: ExtractSettings,
    loaded: LoadedInput,
    store: FeatureStore,
    sound: dict[Layer, np.ndarray],
    advance: Advance,
) -> None:
    """Each worker writes its own rows. A share is whole chunks, so that no chunk has two writers."""
    count, step = len(loaded.samples), max(MAX_BATCH.values())
    spans = (range(start, min(start + step, count)) for start in range(0, count, step))
    shares = [(rows, {layer: own[rows] for layer, own in sound.items()}, count) for rows in spans]
    shares = [share for share in shares if not np.all([*share[1].values()])]
    for (_, own, _), _ in workers.map(settings, partial(_set_up, loaded.made), _write_share, shares):
        advance(int((~np.all([*own.values()], axis=0)).sum()))
    store.remove_partial_chunks()  # of a worker that died


def _row_bytes(inputs: ImageInput) -> int:
    return (
        sum(layer.values for layer in inputs.layers) * np.dtype(STORED[inputs.identity["precision"]]).itemsize
    )


def _per_image(inputs: ImageInput) -> int:
    return 2 * _row_bytes(inputs) + LIVE_TENSORS * inputs.largest * 4  # a copy, and Zarr's of it


def _batch(inputs: ImageInput, budget: int, device: torch.device) -> int:
    return batch_size(_per_image(inputs), budget, device.type)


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

    def write(layer: Layer, start: int, copy: Tensor, copied: torch.cuda.Event | None) -> None:
        if copied:
            copied.synchronize()
        values = copy.numpy()
        if not np.isfinite(values).all():
            raise EarsweepError(
                f"Layer `{layer.name}` holds NaN or infinite values. "
                "Use --precision fp32, or leave the layer out with --layers."
            )
        store.write(layer.name, start, values)
        sound[layer][start : start + len(values)] = True

    def keep(layer: Layer, start: int, activations: Tensor) -> None:
        # One write per layer at a time: that bounds memory, and two batches may share a chunk.
        if layer in writes:
            writes[layer].result()
        on_gpu = activations.is_cuda  # then the writer waits for the copy, and the network goes on
        copy = torch.empty(activations.shape, dtype=activations.dtype, pin_memory=on_gpu)
        copy.copy_(activations, non_blocking=on_gpu)
        copied = torch.cuda.current_stream(activations.device).record_event() if on_gpu else None
        writes[layer] = pool.submit(write, layer, start, copy, copied)

    with ThreadPoolExecutor(WRITERS) as pool, one_pass(source):
        for start in range(0, count, batch):
            rows = np.arange(start, min(start + batch, count))
            if layers := [layer for layer in sound if not sound[layer][rows].all()]:
                missing = int((~np.all([sound[layer][rows] for layer in layers], axis=0)).sum())
                source.feed(layers, rows, start, keep)
                advance(missing)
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
