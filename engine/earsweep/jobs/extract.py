"""`extract`: raw activations into a Zarr store."""

import logging
from dataclasses import asdict, replace
from functools import partial

import numpy as np

from earsweep.core.batches import batch_size
from earsweep.core.device import provenance, use_device, used_memory
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch, best_seconds
from earsweep.jobs.results import Estimate, ExtractResult
from earsweep.pipeline.cluster import cluster
from earsweep.pipeline.extraction import (
    STORED,
    Written,
    count_missing,
    stored_bytes,
    working_bytes,
    write_layers,
    write_on_cluster,
    write_scratch,
)
from earsweep.pipeline.inputs import ImageInput
from earsweep.settings.sweeping import ExtractSettings
from earsweep.store.atomic import require_space
from earsweep.store.features import FeatureStore
from earsweep.store.fingerprint import fingerprint
from earsweep.sweeping.cost import seconds_to_start

log = logging.getLogger(__name__)


def extract(settings: ExtractSettings, progress: Progress) -> ExtractResult | Estimate:
    with use_device(settings.device) as device:
        watch = Stopwatch(device)
        with watch.stage("setup"):
            inputs = ImageInput(settings, device)
            budget = inputs.budget()
            batch = batch_size(working_bytes(inputs), budget, device)
            store = FeatureStore(settings.out) if settings.out else None
            earlier = store.earlier(inputs.identity.to_json(), settings.overwrite) if store else {}
        if settings.dry_run or store is None:
            return _estimate(inputs, budget, batch, watch)

        with watch.stage("decode"):
            loaded = inputs.load(progress, earlier.get("mirrored"))
        samples, count = loaded.samples, len(loaded.samples)
        identity = inputs.identity.to_json() | {"samples_fingerprint": fingerprint([dict(samples.columns)])}
        with store.claim(identity, settings.overwrite):
            store.update(complete=False, mirrored=loaded.mirrored, fallbacks=loaded.fallbacks)
            store.save_columns(samples.columns)
            with watch.stage("check"):
                written = _prepare_layers(store, inputs, count, batch, progress)
            if reused := count - count_missing(written):
                log.info("Resuming: %d finished images are reused.", reused)
            with (
                watch.stage("capture"),
                progress.task("Extracting", count - reused) as advance,
                cluster(settings, needed=reused < count) as workers,
            ):
                if workers:
                    memory = settings.memory or workers.memory_per_worker(budget, inputs.pixel_bytes)
                    theirs = replace(inputs.preprocessor.for_workers(settings), memory=memory)
                    write_on_cluster(workers, theirs, loaded, written, advance)
                    store.remove_partial_chunks()  # of a worker that died
                else:
                    write_layers(loaded.source, store, written, batch, advance)
            store.update(layers=[asdict(layer) for layer in inputs.known], decoder=loaded.decoder)
            store.update(skipped=samples.skipped, filtered=sorted(samples.filtered), images_reused=reused)
            store.update(**provenance(device), complete=True)
    names, size = [layer.name for layer in inputs.layers], stored_bytes(inputs) * count
    return ExtractResult(store.path, names, count, reused, list(samples.skipped), size, watch.seconds())


def _prepare_layers(
    store: FeatureStore, inputs: ImageInput, count: int, batch: int, progress: Progress
) -> Written:
    """Create or check each layer's array, and make sure that the disk can take the missing rows."""
    dtype, written = STORED[inputs.precision], {}
    with progress.task("Checking", len(inputs.layers)) as advance:
        for layer in inputs.layers:
            written[layer] = store.prepare_layer(layer.name, (count, *layer.shape), dtype, batch)
            advance(1)
    missing = sum(layer.values * int((~rows).sum()) for layer, rows in written.items())
    require_space(store.path, missing * np.dtype(dtype).itemsize, "`sweep` needs no store.")
    return written


def _estimate(inputs: ImageInput, budget: int, batch: int, watch: Stopwatch) -> Estimate:
    start, peak = seconds_to_start(watch), batch * working_bytes(inputs)
    total = peak + inputs.pixel_bytes + used_memory(watch.device)
    loaded, loading = inputs.time_sample(256)
    count, images = min(batch, len(loaded.samples)), len(inputs.samples)
    write = partial(write_scratch, loaded.source, inputs.layers, STORED[inputs.precision], count, count)
    seconds = {"start": start, **loading, "capture": best_seconds(write, watch.device) / count * images}
    seconds["total"] = sum(seconds.values())
    memory = budget, peak, inputs.pixel_bytes, total
    return Estimate(
        images, len(inputs.layers), 0, 0, 1, 0, batch, *memory, stored_bytes(inputs) * images, seconds
    )
