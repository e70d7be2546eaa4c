"""Write a network's activations to a feature store: in this process, or on a cluster."""

import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from earsweep.core import tuning
from earsweep.core.batches import activation_bytes, batch_size, map_batches, split_rows
from earsweep.core.device import start_copy_to_host
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Advance, ignore
from earsweep.features.capture import one_pass
from earsweep.features.layer import Layer, LayerSource
from earsweep.pipeline.cluster import Workers
from earsweep.pipeline.inputs import ImageInput, LoadedInput
from earsweep.settings.sweeping import ExtractSettings
from earsweep.store.features import FeatureStore

STORED = {"fp32": "float32", "tf32": "float32", "fp16": "float16"}  # by precision

Written = dict[Layer, np.ndarray]  # for each layer, [N] bool: the rows that are in the store and intact


def stored_bytes(inputs: ImageInput) -> int:
    """Count the bytes that one image's layers take in the store."""
    return sum(layer.values for layer in inputs.layers) * np.dtype(STORED[inputs.precision]).itemsize


def working_bytes(inputs: ImageInput) -> int:
    """Count the bytes per image of a batch: the network's tensors, a copy of the layers, and Zarr's copy."""
    return activation_bytes(inputs.largest) + 2 * stored_bytes(inputs)


def count_missing(written: Written, rows: slice | range = slice(None)) -> int:
    """Count the images among `rows` that lack at least one layer."""
    return int((~np.all([own[rows] for own in written.values()], axis=0)).sum())


def write_layers(
    source: LayerSource, store: FeatureStore, written: Written, batch: int, advance: Advance = ignore
) -> None:
    """Compute the rows that are missing. Threads write one batch while the next is computed."""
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

    def run(rows: range) -> int:
        missing = count_missing(written, rows)
        if layers := [layer for layer in written if not written[layer][rows].all()]:
            source.feed(layers, np.array(rows), rows.start, submit)
        return missing

    with ThreadPoolExecutor(tuning.WRITER_THREADS) as pool, one_pass(source):
        for done in map_batches(run, range(len(next(iter(written.values())))), batch, min_size=2):
            advance(done)
        for pending in writes.values():
            pending.result()


def write_scratch(source: LayerSource, layers: Sequence[Layer], dtype: str, count: int, batch: int) -> None:
    """Write the first `count` samples to a store that is thrown away, to be timed."""
    with tempfile.TemporaryDirectory() as folder:
        store = FeatureStore(Path(folder))
        empty = {one: store.prepare_layer(one.name, (count, *one.shape), dtype, batch) for one in layers}
        write_layers(source, store, empty, batch)


def _set_up_worker(
    expected: str, mirrored: list[str], settings: ExtractSettings, device: torch.device
) -> Any:
    inputs = ImageInput(settings, device)
    loaded = inputs.load_in_worker(expected, mirrored)
    batch = batch_size(working_bytes(inputs), inputs.budget(), device)
    assert settings.out
    return partial(write_layers, loaded.source, FeatureStore(settings.out), batch=batch), len(loaded.samples)


def _write_part(worker: tuple[Callable[[Written], None], int], part: tuple[range, Written]) -> None:
    write, count = worker
    rows, written = part
    others = (rows.start, count - rows.stop)  # these count as written, so they are left alone
    write({layer: np.pad(own, others, constant_values=True) for layer, own in written.items()})


def write_on_cluster(
    workers: Workers, settings: ExtractSettings, loaded: LoadedInput, written: Written, advance: Advance
) -> None:
    """Have workers write the missing rows. A part is whole chunks, so that no chunk has two writers."""
    spans = split_rows(range(len(loaded.samples)), max(vars(tuning.SWEEP_BATCH).values()))
    missing = [rows for rows in spans if count_missing(written, rows)]
    parts = [(rows, {layer: own[rows] for layer, own in written.items()}) for rows in missing]
    set_up = partial(_set_up_worker, *loaded.for_workers)
    for (_, own), _ in workers.map(settings, set_up, _write_part, parts):
        advance(count_missing(own))
