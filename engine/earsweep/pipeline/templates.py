"""Templates that are already made, in a file or in memory, with their labels. It loads no torch."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from earsweep.core.errors import EarsweepError, first_line
from earsweep.data.labels import NO_SUBJECT
from earsweep.data.samples import Samples
from earsweep.data.scores import as_array
from earsweep.pipeline.exclusions import measured_rows, require_few_skipped
from earsweep.pipeline.labelling import label_templates
from earsweep.settings.base import IN_MEMORY
from earsweep.settings.shared import MeasureSettings
from earsweep.store.overlap import TrainingOverlap
from earsweep.store.templates import TemplateFile, checked_templates, read_templates

log = logging.getLogger(__name__)

ZERO = "its template is all zero"


@dataclass(frozen=True)
class LabelledTemplates:
    """The usable templates of a file or an array, with their samples."""

    samples: Samples  # the others are in its `skipped`
    file: TemplateFile
    rows: np.ndarray  # [N] rows of `file`
    training: TrainingOverlap = field(default_factory=TrainingOverlap)

    @cached_property
    def values(self) -> np.ndarray:
        """The [N, D] fp32 templates, whose inner product is the score."""
        return self.file.floats(self.rows)

    @property
    def trained_people(self) -> set[str]:
        """The people whom the encoder learned from."""
        return set(compress(self.samples.persons, self.file.column("training")[self.rows]))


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
    unknown = {row: NO_SUBJECT for row, name in enumerate(listed.columns["subject"]) if not name}
    unusable = unknown | zero_rows(file)
    warn_of_skipped(origin, listed.paths, unusable)
    if len(unusable) == len(listed):
        raise EarsweepError(f"{origin}: every template is all zero or has no subject. Check how it was made.")
    rows = np.delete(np.arange(len(listed)), list(unusable))
    return LabelledTemplates(listed.without(unusable) if unusable else listed, file, rows)


def for_measuring(settings: MeasureSettings, *files: LabelledTemplates) -> list[LabelledTemplates]:
    """Check that few templates are missing, and leave out the people whom any file's encoder learned from."""
    trained, measured = {person for each in files for person in each.trained_people}, []
    for each in files:
        require_few_skipped(each.samples, settings.max_skipped)
        rows, overlap = measured_rows(each.samples, trained, settings.include_training)
        measured.append(LabelledTemplates(each.samples.only(rows), each.file, each.rows[rows], overlap))
    return measured
