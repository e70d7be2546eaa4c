"""The templates that an audit judges labels with: an encoder's, or those of one layer."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from earsweep.alignment.orient import MODEL, SIZE
from earsweep.auditing.sets import AuditedSets
from earsweep.core import tuning
from earsweep.core.batches import map_batches
from earsweep.core.device import move_module, to_device
from earsweep.core.errors import EarsweepError
from earsweep.core.paths import with_root
from earsweep.core.progress import Progress
from earsweep.data.samples import Samples, evenly_spaced
from earsweep.encoder.whitening import SampleBasis
from earsweep.features.capture import TracedNetwork
from earsweep.features.models import load_network
from earsweep.features.truncated import TruncatedModel
from earsweep.pipeline.preprocess import Preprocessor
from earsweep.scoring.cosine import Cosine
from earsweep.settings.encoding import EmbedSettings
from earsweep.settings.evaluation import AuditSettings
from earsweep.settings.shared import ImageSettings
from earsweep.store.templates import read_templates

LAYER = "layer3.0.bn2"  # the best on EarVN1.0 and on IIT Delhi's set
SAMPLE = 2048  # images that the mean and the principal components come from
VALUES = 512


def _read_unit_templates(path: Path, samples: Samples) -> np.ndarray:
    file = read_templates(path)
    rows = {name: row for row, name in enumerate(with_root(file.paths, set(samples.paths)))}
    if absent := [name for name in samples.paths if name not in rows]:
        raise EarsweepError(f"{samples.source}: the encoder cannot use {absent[0]}. Audit without --encoder.")
    values = file.floats([rows[name] for name in samples.paths])
    return values / np.linalg.norm(values, axis=1, keepdims=True).clip(1e-30)


def encoder_templates(
    settings: AuditSettings, sets: AuditedSets, embed: Callable[[EmbedSettings], object]
) -> np.ndarray:
    """Return the encoder's unit templates. `embed` writes them to files, from which the audit resumes."""
    file = settings.out / "audit-data.npz"
    embed(own := EmbedSettings.taken_from(settings, out=file, overwrite=False))
    templates = _read_unit_templates(file, sets.samples)
    if not sets.against:
        return templates
    file = settings.out / "audit-against.npz"
    shared = {name: getattr(own, name) for name in ("encoder", "device", "decoder", "bit_depth")}
    embed(EmbedSettings(data=Path(sets.against.source), out=file, **shared))
    return np.vstack([templates, _read_unit_templates(file, sets.against)])


@torch.no_grad()
def layer_templates(
    settings: AuditSettings, samples: Samples, device: torch.device, progress: Progress
) -> np.ndarray:
    """Return unit templates of one layer: oriented, centred, and cut to their principal components.

    They read no label, so a wrong one cannot hide itself. All samples must be usable.
    """
    oriented = ImageSettings.taken_from(settings, orient="auto", strict=True)
    pixels = Preprocessor(oriented, samples, device, None).pixels(SIZE, progress).values
    network = TracedNetwork(load_network(MODEL, SIZE, settings.random_weights))
    layer = network.layer(LAYER)
    model, cosine = move_module(TruncatedModel(network, [layer]), device), Cosine.of(layer, "channel")
    batch = tuning.SWEEP_BATCH(device)

    def features(rows: np.ndarray) -> Tensor:
        images = to_device(pixels[to_device(rows, pixels.device)], device)
        return model(images, lambda _, found: cosine.templates(found, layer.channel_axis))[0].cpu()

    sample = np.array(evenly_spaced(len(pixels), SAMPLE))
    rest = np.setdiff1d(np.arange(len(pixels)), sample)
    with progress.task("Reading features", len(pixels)) as advance:
        first = torch.cat(list(map_batches(features, sample, batch, advance)))
        mean = first.mean(0)
        basis = SampleBasis(first.sub_(mean))
        rank = basis.of_sample.shape[1]
        components = basis.widened(np.eye(rank)[:, -VALUES:]).T
        parts = [first @ components]
        parts += [(each - mean) @ components for each in map_batches(features, rest, batch, advance)]
    values = normalize(torch.cat(parts)).numpy()[np.argsort(np.r_[sample, rest])]
    return values if rank else np.ones((len(pixels), 1), np.float32)  # all images are equal
