"""What `sweep` and `extract` start from: images with a network, a feature store, or templates."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from earsweep.alignment.methods import alignment_class
from earsweep.core import tuning
from earsweep.core.device import default_budget
from earsweep.core.errors import EarsweepError
from earsweep.core.norms import HANDCRAFTED
from earsweep.core.progress import Progress
from earsweep.core.size import format_size, height_width
from earsweep.data.labels import NO_SUBJECT, known_subjects
from earsweep.data.reading import read_data
from earsweep.data.samples import Samples
from earsweep.features.capture import StoreSource, TracedNetwork
from earsweep.features.handcrafted import Handcrafted
from earsweep.features.layer import Layer, LayerSource, TemplateSource, select_layers
from earsweep.features.models import load_network
from earsweep.features.network import DEFAULT_SIZE, Network, TrainingFacts
from earsweep.imaging.pixels import Pixels, pixel_bytes, pixel_device
from earsweep.pipeline.exclusions import (
    filtered_people_with,
    measured_rows,
    people_with,
    require_few_skipped,
    swept_rows,
)
from earsweep.pipeline.preprocess import MAP_FLAGS, MASK_FOLDER, Preprocessor
from earsweep.pipeline.templates import LabelledTemplates, load_templates
from earsweep.settings.base import option
from earsweep.settings.shared import NetworkSettings
from earsweep.settings.sweeping import ExtractSettings, SweepSettings
from earsweep.store.features import FeatureStore
from earsweep.store.fingerprint import fingerprint
from earsweep.store.identity import InputIdentity, merge_fields
from earsweep.store.overlap import TrainingOverlap
from earsweep.store.rows import Skipped
from earsweep.store.templates import is_template_file

log = logging.getLogger(__name__)

_NETWORK_FLAGS = ("model", "size", "precision", "mean", "std", "random_weights")


@dataclass(frozen=True)
class LoadedInput:
    """The samples that could be decoded, and the source that gives their activations."""

    samples: Samples  # the usable ones
    source: LayerSource
    decoder: str
    mirrored: list[str]
    fallbacks: list[tuple[str, str]]
    uncertain_side: list[str] | None = None  # as in `Pixels`


class Input:
    """What a sweep starts from. It knows its samples and layers before anything is decoded."""

    samples: Samples
    layers: list[Layer]  # the chosen ones
    largest: int  # values per image in the largest tensor of a pass
    identity: InputIdentity
    pixel_bytes = 0
    stored_paths: Sequence[str] | None = None  # the samples' paths as a template file spells them
    training = TrainingOverlap()
    _loaded: LoadedInput

    def default_budget(self, device: torch.device) -> int:
        """Choose a sweep's memory budget in bytes, if `--memory` is not given."""
        return default_budget(device)

    def cache_points(self) -> dict[Layer, int]:
        """List the block outputs that a pass can start from, with their bytes per image."""
        return {}

    def parents(self) -> dict[int, int]:
        """Map each tensor that can be derived without a pass to the tensor that it is derived from."""
        return {}

    def load(self, progress: Progress, mirrored: list[str] | None = None) -> LoadedInput:
        """Decode the images. `mirrored` repeats the orientation of the run that is resumed."""
        return self._loaded

    def time_sample(self, count: int) -> tuple[LoadedInput, dict[str, float]]:
        """Load about `count` images for `--dry-run`, and estimate the seconds that all would take."""
        return self._loaded, {}


def chosen_network(settings: NetworkSettings) -> Network:
    """Load the network that `--model` names, with any `--mean` and `--std` applied."""
    if settings.model is None:
        raise EarsweepError("--model is missing. Give a timm name such as resnet18.a1_in1k, or hf:REPO.")
    given = settings.size, settings.random_weights, settings.weights, settings.mean, settings.std
    return load_network(settings.model, *given)


def chosen_model(settings: SweepSettings | ExtractSettings) -> TracedNetwork | Handcrafted:
    """Make the model that `--model` names: a traced network, or LBP, HOG or SIFT."""
    if str(settings.model).lower() not in HANDCRAFTED:
        return TracedNetwork(chosen_network(settings))
    if settings.precision not in (None, "fp32") or settings.mean or settings.std:
        raise EarsweepError(f"{settings.model} reads 8-bit pixels. Leave out --precision, --mean and --std.")
    if settings.weights:
        raise EarsweepError(f"{settings.model} has no weights. Leave out --weights.")
    size = settings.size or alignment_class(settings.align).default_size or DEFAULT_SIZE
    options = settings.hog_block, settings.hog_overlap, settings.sift_keypoints
    return Handcrafted(settings.model.lower(), size, *options)


class ImageInput(Input):
    """Images with a model. The settings are checked at once, before any image is decoded."""

    def __init__(self, settings: SweepSettings | ExtractSettings, device: torch.device) -> None:
        self._device = device
        self.samples = read_data(settings, labelled=None if isinstance(settings, ExtractSettings) else True)
        self._model = model = chosen_model(settings)
        network = model.network if isinstance(model, TracedNetwork) else None
        trained, facts = (network.preprocessing, network.training) if network else (None, TrainingFacts())
        self.trained_people = people_with(self.samples, facts.images)
        self.trained_people |= filtered_people_with(settings, self.samples, facts.images)
        self._max_skipped = 1.0
        if isinstance(settings, SweepSettings):
            self._max_skipped = settings.max_skipped
            rows, self.training = measured_rows(self.samples, self.trained_people, settings.include_training)
            self.samples = self.samples.only(rows)
        mask_folder = settings.out and settings.out / MASK_FOLDER
        # A network that sums an image with its mirror image stores no orientation, but its layers need one.
        orients = trained is None or facts.mirror_sum
        is_small = settings.decoder == "auto" and len(self.samples) < tuning.MIN_IMAGES_FOR_DALI
        decoding = replace(settings, decoder="pillow") if is_small else settings
        self.preprocessor = Preprocessor(
            decoding, self.samples, device, mask_folder, trained, orients=orients
        )
        self.size = model.size
        self.all_layers = model.layers
        self.largest = model.largest
        self.layers = select_layers(self.all_layers, settings.layers, model.name)
        self.pixel_bytes = pixel_bytes(len(self.samples), model.size)
        self.precision = settings.precision or "fp32"
        self.identity = InputIdentity(
            **merge_fields(model.identity, self.preprocessor.identity, decoder=settings.decoder),
            precision=self.precision,
            layers=[layer.name for layer in self.layers],
            # A sweep adds it later, from the digests that decoding finds.
            images_fingerprint=None if isinstance(settings, SweepSettings) else self.samples.fingerprint,
        )
        if settings.precision == "tf32" and not tuning.HAS_TF32(device):
            log.warning("TF32 needs a GPU, so the network runs in fp32 here.")
        if self.identity.random_weights:
            log.warning("%s runs on random weights: metrics say nothing about the trained model.", model.name)

    def cache_points(self) -> dict[Layer, int]:
        model = self._model
        return model.block_bytes(self.precision) if isinstance(model, TracedNetwork) else {}

    def parents(self) -> dict[int, int]:
        return self._model.parents if isinstance(self._model, TracedNetwork) else {}

    def default_budget(self, device: torch.device) -> int:
        """Choose a budget that leaves room for the pixels. Call it before `load` allocates them."""
        on_device = pixel_device(len(self.samples), self.size, device) == device
        return default_budget(device, self.pixel_bytes * on_device)

    def reusable_source(self, count: int) -> tuple[torch.Tensor, LayerSource]:
        """Return room for the pixels of `count` images, and a source that reads whatever is put there."""
        pixels = torch.zeros(count, *height_width(self.size), 3, dtype=torch.uint8, device=self._device)
        return pixels, self._model.source(pixels, self._device, self.precision)

    def _with_source(self, pixels: Pixels) -> LoadedInput:
        source = self._model.source(pixels.values, self._device, self.precision)
        notes = pixels.mirrored, pixels.fallbacks, pixels.uncertain_side
        return LoadedInput(pixels.samples, source, pixels.decoder, *notes)

    def load(self, progress: Progress, mirrored: list[str] | None = None) -> LoadedInput:
        pixels = self.preprocessor.pixels(self.size, progress, mirrored)
        require_few_skipped(pixels.samples, self._max_skipped)
        return self._with_source(pixels)

    def time_sample(self, count: int) -> tuple[LoadedInput, dict[str, float]]:
        pixels, seconds = self.preprocessor.time_sample(self.size, count)
        return self._with_source(pixels), seconds


class StoreInput(Input):
    """A feature store, which fixes the model and the preprocessing."""

    def __init__(self, settings: SweepSettings, device: torch.device) -> None:
        store = FeatureStore(settings.data)
        record = store.finished_record()
        made = record["identity"]
        identity = InputIdentity.from_json(made)
        if settings.weights:
            raise EarsweepError(
                f"{settings.data}: holds activations, so no network runs. Leave --weights out."
            )
        for name in (*_NETWORK_FLAGS, "align", "orient", "bit_depth", "subject_pattern", "boxes", *MAP_FLAGS):
            given = getattr(settings, name)
            given = type(given).__name__ if isinstance(given, torch.nn.Module) else given
            if given and (list(given) if isinstance(given, tuple) else given) != made.get(name):
                flag = option(name)
                before = made.get(name)
                if name == "size" and identity.size and settings.size:
                    before, given = format_size(identity.size), format_size(settings.size)
                problem = f"was extracted with {flag} {before}, not {given}"
                raise EarsweepError(f"{settings.data}: {problem}. Leave {flag} out.")

        known = [Layer(**entry | {"shape": tuple(entry["shape"])}) for entry in record["layers"]]
        stored = {layer.name: layer for layer in known if layer.name in (identity.layers or ())}
        by_tensor = {layer.tensor: layer for layer in stored.values()}
        aliases = {layer.name: by_tensor[layer.tensor] for layer in known if layer.tensor in by_tensor}
        arrays = aliases | stored
        known = [replace(layer, listed=layer.name in stored) for layer in known if layer.name in arrays]
        self.layers = select_layers(known, settings.layers, str(settings.data))
        self.largest = max(layer.values for layer in self.layers)

        skipped = tuple(Skipped(*entry) for entry in record["skipped"])
        unfiltered = Samples(settings.data, "store", store.columns(), skipped=skipped)
        if not unfiltered.has_subjects:
            cause = "was extracted from images without subjects, so no pair is genuine or impostor"
            raise EarsweepError(f"{settings.data}: {cause}. Extract from subject folders or a manifest.")
        subjects = known_subjects(settings.data, unfiltered.columns["subject"], unfiltered.paths)
        skipped += tuple(
            Skipped(path, NO_SUBJECT) for path, own in zip(unfiltered.paths, subjects, strict=True) if not own
        )
        unfiltered = replace(unfiltered, columns={**unfiltered.columns, "subject": subjects}, skipped=skipped)
        rows, self.training = swept_rows(unfiltered, set(record["trained_people"]), settings)
        self.samples = replace(unfiltered, filtered=frozenset(record["filtered"])).only(rows)
        source = StoreSource(store, arrays, np.array(rows), device)
        kept = set(self.samples.paths)
        mirrored = [path for path in record["mirrored"] if path in kept]
        fallbacks = [(path, reason) for path, reason in record["fallbacks"] if path in kept]
        uncertain = record.get("uncertain_side")
        uncertain = uncertain and [path for path in uncertain if path in kept]
        self._loaded = LoadedInput(self.samples, source, record["decoder"], mirrored, fallbacks, uncertain)
        if len(rows) < len(unfiltered):
            identity = replace(identity, images_fingerprint=fingerprint([identity.images_fingerprint, rows]))
        self.identity = replace(identity, layers=[layer.name for layer in self.layers])


def has_templates(settings: SweepSettings) -> bool:
    """Return whether a sweep starts from templates, rather than from images or a feature store."""
    return settings.templates is not None or is_template_file(settings.data)


def read_swept_templates(settings: SweepSettings) -> LabelledTemplates:
    return load_templates(
        settings.data if settings.templates is None else settings.templates,
        labels=settings.labels,
        subjects=settings.subjects,
        pattern=settings.subject_pattern,
        protocol=settings.protocol,
    )


class TemplateInput(Input):
    """Templates in a file or in memory, which are scored by their inner product."""

    def __init__(self, settings: SweepSettings, device: torch.device) -> None:
        if settings.model:
            raise EarsweepError(f"{settings.data}: templates are scored as they are. Leave out --model.")
        loaded = read_swept_templates(settings)
        file = loaded.file
        if settings.strict and len(loaded.rows) < len(file.paths):
            path, reason = loaded.samples.skipped[len(file.about.get("skipped", ()))]
            raise EarsweepError(f"{settings.data}: {path}: {reason}. Remove that row, or leave out --strict.")
        kept, self.training = swept_rows(loaded.samples, loaded.trained_people, settings)
        self.samples = loaded.samples.only(kept)
        self.stored_paths = [file.paths[row] for row in loaded.rows[kept]] if file.has_paths else None
        values = loaded.values if len(kept) == len(loaded.rows) else loaded.values[kept]
        source = TemplateSource(values, device)
        self.layers = [source.layer]
        self.largest = source.layer.values
        self._loaded = LoadedInput(self.samples, source, "none", [], [])
        self.identity = InputIdentity(
            model=f"encoder {file.encoder[:8]}" if file.encoder else settings.data.name,
            random_weights=file.about.get("random_weights", False),
            align=file.about.get("align", "unknown"),
            orient=file.about.get("orient", "unknown"),
            details={"templates_fingerprint": fingerprint([values])},
        )
