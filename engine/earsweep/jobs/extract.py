"""`extract`: raw activations into a Zarr store."""

import logging
from dataclasses import asdict, replace
from functools import partial

from earsweep.core.device import default_budget, provenance, use_device, used_memory
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch, best_seconds, seconds_to_start
from earsweep.imaging.pixels import pixel_bytes, stream_batch
from earsweep.jobs.results import Estimate, ExtractResult
from earsweep.pipeline import extraction
from earsweep.pipeline.cluster import cluster
from earsweep.pipeline.inputs import ImageInput
from earsweep.settings.sweeping import ExtractSettings
from earsweep.store.features import FeatureStore
from earsweep.store.fingerprint import fingerprint

log = logging.getLogger(__name__)


def extract(settings: ExtractSettings, progress: Progress) -> ExtractResult | Estimate:
    """Write the chosen layers' activations to a feature store, and resume where an earlier run stopped."""
    with use_device(settings.device) as device:
        watch = Stopwatch(device)
        with watch.stage("setup"):
            inputs = ImageInput(settings, device)
            budget = settings.memory or default_budget(device)
            batch = extraction.choose_batch(inputs, budget, settings.batch, device)
            store = FeatureStore(settings.out) if settings.out else None
            earlier = store.resumed_record(inputs.identity.to_json(), settings.overwrite) if store else {}
        if settings.dry_run or store is None:
            return _estimate(inputs, budget, batch, watch)

        with watch.stage("decode"):
            samples, found = extraction.usable_images(inputs, earlier, progress)
        count, mirrored = len(samples), found["mirrored"]
        identity = inputs.identity.to_json() | {"samples_fingerprint": fingerprint([dict(samples.columns)])}
        with store.claim(identity, settings.overwrite):
            store.update(complete=False, **found)
            store.save_columns(samples.columns)
            with watch.stage("check"):
                written = extraction.prepare_layers(store, inputs, count, batch, progress)
            if reused := count - extraction.count_missing(written):
                log.info("Resuming: %d finished images are reused.", reused)
            task = progress.task("Extracting", count - reused)
            with watch.stage("capture"), task as advance, cluster(settings, needed=reused < count) as workers:
                if workers:
                    memory = settings.memory or workers.memory_per_worker(budget, 0)
                    for_workers = replace(inputs.preprocessor.for_workers(settings), memory=memory)
                    extraction.write_on_cluster(workers, for_workers, samples, mirrored, written, advance)
                    store.remove_partial_chunks()  # of a worker that died
                else:
                    inputs.preprocessor.make_masks(progress)
                    extractor = extraction.Extractor(inputs, samples, set(mirrored), batch, store)
                    extractor.write(written, range(count), advance)
            store.update(layers=[asdict(layer) for layer in inputs.all_layers])
            store.update(filtered=sorted(samples.filtered), trained_people=sorted(inputs.trained_people))
            store.update(**provenance(device), images_reused=reused, complete=True)
    names = [layer.name for layer in inputs.layers]
    size = extraction.stored_bytes(inputs) * count
    return ExtractResult(store.path, names, count, reused, list(samples.skipped), size, watch.seconds())


def _estimate(inputs: ImageInput, budget: int, batch: int, watch: Stopwatch) -> Estimate:
    """Estimate the time, memory and disk space for `--dry-run`, by timing one batch."""
    start = seconds_to_start(watch)
    peak = batch * extraction.working_bytes(inputs)
    held = pixel_bytes(batch + stream_batch(batch), inputs.size)
    total = peak + held + used_memory(watch.device)
    loaded, loading = inputs.time_sample(256)
    loading["decode"] *= 2  # once to find the usable images, and once for the network
    count = min(batch, len(loaded.samples))
    images = len(inputs.samples)
    dtype = extraction.STORED[inputs.precision]
    write = partial(extraction.write_scratch, loaded.source, inputs.layers, dtype, count, count)
    seconds = {"start": start, **loading, "capture": best_seconds(write, watch.device) / count * images}
    seconds["total"] = sum(seconds.values())
    memory = budget, peak, held, total
    disk = extraction.stored_bytes(inputs) * images
    return Estimate(images, len(inputs.layers), 0, 0, 1, 0, batch, *memory, disk, seconds)
