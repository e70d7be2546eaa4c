"""What `bench` runs on: images drawn from DATA, and each model or encoder, loaded once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from earsweep.core import limits
from earsweep.core.device import move_module
from earsweep.core.errors import EarsweepError
from earsweep.core.paths import without_folders
from earsweep.core.size import format_size
from earsweep.data.reading import read_samples
from earsweep.data.samples import Samples, evenly_spaced
from earsweep.encoder.embedding import EmbedJob
from earsweep.encoder.folder import EncoderBundle
from earsweep.encoder.from_model import chosen_encoder
from earsweep.settings.encoding import EmbedSettings
from earsweep.settings.sweeping import BenchSettings
from earsweep.store.fingerprint import fingerprint

DEFAULT_MODEL, DEFAULT_SIZE = "resnet18", 112


@dataclass(frozen=True)
class _Drawn(Samples):
    """Some rows of a set. They get the kind of readers that the whole set would."""

    total: int = 0

    def suits_processes(self, count: int) -> bool:
        return super().suits_processes(self.total)


class Images:
    """Deals out DATA in a fixed random order, so that no file comes again before all have come."""

    def __init__(self, data: Path) -> None:
        self.samples = read_samples(data, labelled=False, limit=limits.MAX_EMBEDDED_IMAGES)
        self.skipped = dict(self.samples.skipped)  # path -> reason, of the unusable files met so far
        self._order = cycle(np.random.default_rng(0).permutation(len(self.samples)))

    def _take(self, rows: Sequence[int]) -> Samples:
        some = self.samples.take(rows)
        return _Drawn(some.source, some.layout, some.columns, some.files, total=len(self.samples))

    def draw(self, count: int) -> Samples:
        """Return the next `count` images in DATA's own order, with repeats if it has fewer."""
        rows = np.fromiter(islice(self._order, count), np.int64, count)
        passes = np.array_split(rows, -(-count // len(self.samples)))
        return self._take(np.concatenate([np.sort(each) for each in passes]).tolist())

    def spaced(self, count: int) -> Samples:
        """Return the same images on every call, up to `count`."""
        return self._take(evenly_spaced(len(self.samples), count))

    def facts(self) -> dict[str, Any]:
        """Describe DATA for a record, without naming a file."""
        count = len(self.samples)
        return {
            "images": count,
            "paths_fingerprint": fingerprint([[*self.spaced(1024).paths]]),
            "readers": "processes" if self.samples.suits_processes(count) else "threads",
            "skipped": len(self.skipped),
        }


@dataclass(frozen=True)
class Workload:
    """A model or an encoder, with the settings under which `embed` would run it."""

    name: str
    settings: EmbedSettings
    encoder: EncoderBundle

    @property
    def size(self) -> int | str:
        size = self.encoder.graph.sizes[0]
        return size if isinstance(size, int) else format_size(size)

    @property
    def weight_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.encoder.graph.state_dict().values())

    @property
    def facts(self) -> dict[str, Any]:
        random = any(branch.model.network.random_weights for branch in self.encoder.graph.branches)
        return {"is_encoder": self.settings.encoder is not None, "random_weights": random}

    def problem(self, samples: Samples, device: torch.device) -> str:
        """Say what DATA lacks for this model's own alignment, if anything. Bad masks or landmarks raise."""
        try:
            with self.job(samples, device) as job:
                needs_masks = bool(job.preprocessor.identity.segmenter)
        except EarsweepError as error:
            if self.settings.masks or self.settings.landmarks:
                raise
            return str(error).replace(str(samples.source), "DATA")
        return "it aligns by masks. Make them with `segment`, and give --masks" * needs_masks

    @contextmanager
    def job(self, samples: Samples, device: torch.device, **changes: Any) -> Iterator[EmbedJob]:
        """Yield an `embed` job. Afterwards the weights leave the device, to make room for the next."""
        try:
            yield EmbedJob(replace(self.settings, **changes), device, samples, self.encoder)
        finally:
            for module in filter(None, (self.encoder.graph, self.encoder.orienter)):
                move_module(module, torch.device("cpu"))


def load_workloads(settings: BenchSettings, data: Path, scratch: Path) -> list[Workload]:
    """Load each `--model`, and then `--encoder`. Their templates go to a file in `scratch`."""
    shared: dict[str, Any] = {"data": data, "out": scratch / "templates.npz", "overwrite": True}
    shared |= {"masks": settings.masks, "landmarks": settings.landmarks}
    network = {name: getattr(settings, name) for name in ("weights", "mean", "std")}
    named = []
    for model in dict.fromkeys(settings.model or (() if settings.encoder else [DEFAULT_MODEL])):
        is_named = isinstance(model, str)
        random = settings.random_weights or (is_named and not settings.pretrained)
        own = {"model": (model,), "size": settings.size or DEFAULT_SIZE, "random_weights": random, **network}
        named.append((without_folders(model) if is_named else type(model).__name__, own))
    if settings.encoder:
        named.append((settings.encoder.resolve().name, {"encoder": settings.encoder}))
    names, found = [name for name, _ in named], []
    for number, (name, own) in enumerate(named, 1):
        embed = EmbedSettings(**shared, **own)
        label = name if names.count(name) == 1 else f"{name} ({number})"
        found.append(Workload(label, embed, chosen_encoder(embed)))
    return found
