"""Write a network's activations to a feature store: in this process, or on a cluster."""

import logging
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from earsweep.core import tuning
from earsweep.core.batches import activation_bytes, batch_size, map_batches, split_rows
from earsweep.core.device import default_budget, start_copy_to_host
from earsweep.core.errors import EarsweepError
from earsweep.core.memory import free_host_memory
from earsweep.core.progress import Advance, Progress, ignore
from earsweep.data.samples import Samples
from earsweep.features.capture import one_pass
from earsweep.features.layer import Layer, LayerSource
from earsweep.imaging.pixels import require_usable
from earsweep.pipeline.cluster import Workers, require_same_samples
from earsweep.pipeline.inputs import ImageInput
from earsweep.pipeline.preprocess import warn_of_problems
from earsweep.settings.sweeping import ExtractSettings
from earsweep.store.atomic import require_space
from earsweep.store.features import FeatureStore
from earsweep.store.folder import Record

log = logging.getLogger(__name__)

STORED = {"fp32": "float32", "tf32": "float32", "fp16": "float16", "bf16": "float32"}  # by precision
PART = 256  # rows that a worker takes at once, and that a chunk holds at most

Written = dict[Layer, np.ndarray]  # for each layer, [N] bool: the rows that are in the store and intact


def stored_bytes(inputs: ImageInput) -> int:
    """Count the bytes that one image's layers take in the store."""
    return sum(layer.values for layer in inputs.layers) * np.dtype(STORED[inputs.precision]).itemsize


def working_bytes(inputs: ImageInput) -> int:
    """Count the bytes per image of a batch: the network's tensors, a copy of the layers, and Zarr's copy."""
    return activation_bytes(inputs.largest) + 2 * stored_bytes(inputs)


def choose_batch(inputs: ImageInput, budget: int, asked: int | None, device: torch.device) -> int:
    """Choose the batch size, within the budget and within the host's memory."""
    # Two batches are on their way, in pinned memory that is rounded up to powers of two, and Zarr copies one.
    room = min(tuning.MAX_HOST_BYTES, free_host_memory() // 2) // (5 * stored_bytes(inputs))
    fits = 1 << max(2, room).bit_length() - 1
    if asked and asked > max(2, room):
        log.warning("--batch %d would crowd the host's memory with these layers, so it is %d.", asked, fits)
        return fits
    return asked or min(fits, batch_size(working_bytes(inputs), budget, device))


def chunk_rows(batch: int) -> int:
    """Return the most rows in a chunk: a power of two, so that no chunk lies in two workers' parts."""
    return min(PART, 1 << batch.bit_length() - 1)


def count_missing(written: Written, rows: slice | range = slice(None)) -> int:
    """Count the images among `rows` that lack at least one layer."""
    return int((~np.all([own[rows] for own in written.values()], axis=0)).sum())


def usable_images(inputs: ImageInput, earlier: Record, progress: Progress) -> tuple[Samples, Record]:
    """Return the samples that get a row, and the store's notes on them. A resumed command decodes nothing."""
    listed = inputs.samples
    if "skipped" in earlier:
        reasons = dict(earlier["skipped"])
        unusable = {row: reasons[path] for row, path in enumerate(listed.paths) if path in reasons}
        samples = require_usable(listed, unusable, inputs.preprocessor.reader.strict)
        warn_of_problems(samples.skipped, earlier["fallbacks"])
        return samples, {"mirrored": earlier["mirrored"]}
    found = inputs.preprocessor.pixels(inputs.size, progress, earlier.get("mirrored"), hold=False)
    notes: Record = {name: getattr(found, name) for name in ("mirrored", "fallbacks", "decoder")}
    notes |= {} if found.uncertain_side is None else {"uncertain_side": found.uncertain_side}
    return found.samples, notes | {"skipped": found.samples.skipped}


def prepare_layers(
    store: FeatureStore, inputs: ImageInput, count: int, batch: int, progress: Progress
) -> Written:
    """Create or check each layer's array, and make sure that the disk can take the missing rows."""
    dtype = STORED[inputs.precision]
    written, rows = {}, chunk_rows(batch)
    with progress.task("Checking", len(inputs.layers)) as advance:
        for layer in inputs.layers:
            written[layer] = store.prepare_layer(layer.name, (count, *layer.shape), dtype, rows)
            advance(1)
    missing = sum(layer.values * int((~own).sum()) for layer, own in written.items())
    require_space(store.path, missing * np.dtype(dtype).itemsize, "`sweep` needs no store.")
    return written


def write_layers(
    source: LayerSource,
    batches: Iterable[range],
    store: FeatureStore,
    written: Written,
    advance: Advance = ignore,
) -> None:
    """Compute what is missing of each batch of rows, which the source then holds as its first images.

    Threads write one batch while the next is computed.
    """
    writes: dict[Layer, Future[None]] = {}

    def write(layer: Layer, start: int, copy: Callable[[], np.ndarray]) -> None:
        if not np.isfinite(values := copy()).all():
            raise EarsweepError(
                f"Layer `{layer.name}` holds NaN or infinite values. "
                "Use --precision fp32, or leave the layer out with --layers."
            )
        store.write(layer.name, start, values)
        written[layer][start : start + len(values)] = True

    def submit(layer: Layer, start: int, activations: Tensor) -> None:
        if layer in writes:  # one write per layer at a time bounds memory, and two batches may share a chunk
            writes[layer].result()
        writes[layer] = pool.submit(write, layer, start, start_copy_to_host(activations))

    def run(first: int, rows: range) -> int:
        missing = count_missing(written, rows)
        if layers := [layer for layer in written if not written[layer][rows].all()]:
            source.feed(layers, np.array(rows) - first, rows.start, submit)
        return missing

    with ThreadPoolExecutor(tuning.WRITER_THREADS) as pool, one_pass(source):
        for rows in batches:
            for done in map_batches(partial(run, rows.start), rows, len(rows), min_size=2):
                advance(done)
        for pending in writes.values():
            pending.result()


def write_scratch(source: LayerSource, layers: Sequence[Layer], dtype: str, count: int, batch: int) -> None:
    """Write `count` rows of the source's first images to a store that is thrown away, to be timed."""
    with tempfile.TemporaryDirectory() as folder:
        store, rows = FeatureStore(Path(folder)), chunk_rows(batch)
        empty = {one: store.prepare_layer(one.name, (count, *one.shape), dtype, rows) for one in layers}
        write_layers(source, split_rows(range(count), batch), store, empty)


@dataclass
class Extractor:
    """Streams the usable images through the model into a store. It holds one batch of pixels."""

    inputs: ImageInput
    usable: Samples
    mirrored: set[str]
    batch: int
    store: FeatureStore

    def __post_init__(self) -> None:
        self._pixels, self._source = self.inputs.reusable_source(self.batch)

    def _load(self, batches: Sequence[range]) -> Iterator[range]:
        """Put each batch's pixels into the source, and yield its rows."""
        rows = np.concatenate(batches)
        stream = self.inputs.preprocessor.batches(
            rows, [self.inputs.size], self.mirrored, samples=self.usable
        )
        waiting: Tensor = self._pixels[:0]
        for own in batches:
            while len(waiting) < len(own):
                aligned = next(stream)
                for row, reason in aligned.batch.unusable.items():
                    cause = f"{self.usable.paths[row]} could be used before, and now cannot ({reason})"
                    raise EarsweepError(f"{self.usable.source}: {cause}. Fix it, or add --overwrite.")
                waiting = torch.cat([waiting, aligned.pixels[0]])
            self._pixels[: len(own)], waiting = waiting[: len(own)], waiting[len(own) :]
            yield own
        deque(stream, 0)  # so that its decoder can be used again

    def write(self, written: Written, rows: range, advance: Advance = ignore) -> None:
        """Write what is missing among these rows. A batch that is whole is not even read."""
        if batches := [own for own in split_rows(rows, self.batch) if count_missing(written, own)]:
            write_layers(self._source, self._load(batches), self.store, written, advance)


def _set_up_worker(
    expected: str, skipped: set[str], mirrored: list[str], settings: ExtractSettings, device: torch.device
) -> Extractor:
    inputs = ImageInput(settings, device)
    listed = inputs.samples
    usable = listed.take([row for row, path in enumerate(listed.paths) if path not in skipped])
    require_same_samples(usable, expected)
    batch = choose_batch(inputs, settings.memory or default_budget(device), settings.batch, device)
    assert settings.out
    return Extractor(inputs, usable, set(mirrored), batch, FeatureStore(settings.out))


def _write_part(extractor: Extractor, part: tuple[range, Written]) -> None:
    rows, written = part
    others = (rows.start, len(extractor.usable) - rows.stop)
    extractor.write({layer: np.pad(own, others) for layer, own in written.items()}, rows)


def write_on_cluster(
    workers: Workers,
    settings: ExtractSettings,
    usable: Samples,
    mirrored: list[str],
    written: Written,
    advance: Advance,
) -> None:
    """Have workers write the missing rows. A part is whole chunks, so that no chunk has two writers."""
    missing = [rows for rows in split_rows(range(len(usable)), PART) if count_missing(written, rows)]
    parts = [(rows, {layer: own[rows] for layer, own in written.items()}) for rows in missing]
    set_up = partial(_set_up_worker, usable.fingerprint, {path for path, _ in usable.skipped}, mirrored)
    for (_, own), _ in workers.map(settings, set_up, _write_part, parts):
        advance(count_missing(own))
