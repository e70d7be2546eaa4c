"""Templates that are already made, in a file or in memory, as the input of `sweep` and `evaluate`."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from earsweep.core.device import to_device
from earsweep.core.errors import EarsweepError, first_line
from earsweep.data.samples import Samples
from earsweep.features.layer import Layer, Sink
from earsweep.pipeline.inputs import Input, LoadedInput
from earsweep.pipeline.labelling import label_templates
from earsweep.settings.base import IN_MEMORY
from earsweep.settings.sweeping import SweepSettings
from earsweep.store.fingerprint import fingerprint
from earsweep.store.identity import InputIdentity
from earsweep.store.templates import TemplateFile, checked_templates, is_template_file, read_templates

log = logging.getLogger(__name__)

INNER_PRODUCT = "inner-product"
ZERO = "its template is all zero"


class TemplateSource:
    """A layer source whose one layer is an array of templates."""

    def __init__(self, templates: np.ndarray, device: torch.device) -> None:
        self._templates = templates
        self._device = device
        self.layer = Layer("templates", "Template", templates.shape[1:], 0, 0, 0, 1, True, 0)

    def feed(self, layers: Sequence[Layer], samples: np.ndarray, start: int, sink: Sink) -> None:
        sink(self.layer, start, to_device(self._templates[samples], self._device))


@dataclass(frozen=True)
class LabelledTemplates:
    """The usable templates of a file or an array, with their samples."""

    samples: Samples  # the others are in its `skipped`
    file: TemplateFile
    rows: np.ndarray  # [N] rows of `file`

    @cached_property
    def values(self) -> np.ndarray:
        """The [N, D] fp32 templates, whose inner product is the score."""
        return self.file.floats(self.rows)


def as_array(value: Any) -> np.ndarray:
    """Convert a tensor of any device and precision, a list of tensors or anything array-like to NumPy."""
    if isinstance(value, torch.Tensor):
        is_narrow = value.is_floating_point() and value.element_size() < 4  # NumPy has no bf16
        return (value.float() if is_narrow else value).detach().cpu().numpy()
    if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
        return np.array([*map(as_array, value)])
    return np.asarray(value)


def _in_memory(templates: Any, origin: Path) -> TemplateFile:
    try:
        if np.ma.is_masked(templates):
            raise ValueError("some values are masked")
        return checked_templates({"templates": as_array(templates)}, origin)
    except (ValueError, TypeError, RuntimeError) as error:
        remedy = "Give a path, or numbers of shape [N, D]: one template of D values per image."
        raise EarsweepError(f"{origin}: holds no templates ({first_line(error)}). {remedy}") from error


def warn_of_skipped(origin: Path, paths: Sequence[str], unusable: Mapping[int, str]) -> None:
    """Log one warning per reason, with the count and the first few paths."""
    for reason in dict.fromkeys(unusable.values()):
        names = [paths[row] for row, own in unusable.items() if own == reason]
        shown = ", ".join(names[:10]) + (", ..." if len(names) > 10 else "")
        log.warning("%s: %d of %d rows are skipped (%s): %s", origin, len(names), len(paths), reason, shown)


def zero_rows(file: TemplateFile) -> dict[int, str]:
    """Give the reason for each template without a direction. Systems write a failed image so."""
    return dict.fromkeys(np.flatnonzero(file.peaks == 0).tolist(), ZERO)


def load_templates(
    source: Any,
    *,
    labels: Path | None = None,
    subjects: Any = None,
    subject: str | None = None,
    pattern: str | None = None,
    protocol: str = "all-pairs",
) -> LabelledTemplates:
    """Load and label templates. Rows that are all zero or have no subject are skipped, with a warning.

    Args:
        source: The path of a template file or a `.npy` array, or an [N, D] array, tensor or list.
        labels: A manifest or a list of paths: by `path` if the file has paths, and otherwise row for row.
        subjects: One subject per row, as a sequence or as a file's path.
        subject: The subject of all rows.
        pattern: A regular expression that finds the subject in a path.
        protocol: If it is a pair list with labels, it gives the subjects where nothing else does.
    """
    origin = source if isinstance(source, Path) else Path(IN_MEMORY)
    file = read_templates(source) if isinstance(source, Path) else _in_memory(source, origin)
    subjects = subjects if subject is None else [subject] * len(file.paths)
    listed = label_templates(file, origin, labels, subjects, pattern, protocol)
    unknown = {row: "has no subject" for row, name in enumerate(listed.columns["subject"]) if not name}
    unusable = unknown | zero_rows(file)
    warn_of_skipped(origin, listed.paths, unusable)
    if len(unusable) == len(listed):
        raise EarsweepError(f"{origin}: every template is all zero or has no subject. Check how it was made.")
    rows = np.delete(np.arange(len(listed)), list(unusable))
    return LabelledTemplates(listed.without(unusable) if unusable else listed, file, rows)


def has_templates(settings: SweepSettings) -> bool:
    """Return whether a sweep starts from templates, rather than from images or a feature store."""
    return settings.templates is not None or is_template_file(settings.data)


class TemplateInput(Input):
    """Templates in a file or in memory, which are scored by their inner product."""

    def __init__(self, settings: SweepSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        if settings.model:
            raise EarsweepError(f"{settings.data}: templates are scored as they are. Leave out --model.")
        loaded = load_templates(
            settings.data if settings.templates is None else settings.templates,
            labels=settings.labels,
            subjects=settings.subjects,
            pattern=settings.subject_pattern,
            protocol=settings.protocol,
        )
        file = loaded.file
        if settings.strict and len(loaded.rows) < len(file.paths):
            path, reason = loaded.samples.skipped[len(file.about.get("skipped", ()))]
            raise EarsweepError(f"{settings.data}: {path}: {reason}. Remove that row, or leave out --strict.")
        kept = loaded.samples.matching(settings)
        self.samples = loaded.samples.only(kept)
        # A run's identity holds the paths as the file spells them.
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
