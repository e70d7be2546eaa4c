"""Read the gallery and the probes of `match`, which need no subjects."""

import logging
from collections import Counter
from dataclasses import replace
from pathlib import Path

from earsweep.core.errors import EarsweepError
from earsweep.data.table import clean_paths
from earsweep.gallery.pooling import take_entries
from earsweep.pipeline.labelling import clean_subjects
from earsweep.pipeline.templates import warn_of_skipped, zero_rows
from earsweep.store.templates import TemplateFile, read_templates

log = logging.getLogger(__name__)


def read_unlabelled(path: Path) -> tuple[TemplateFile, dict[int, str]]:
    """Read a template file, and find its zero templates. Warn of those, and of repeated paths."""
    file = read_templates(path)
    warn_of_skipped(path, file.paths, zero := zero_rows(file))
    if len(zero) == len(file.paths):
        raise EarsweepError(f"{path}: every template is all zero. Check how it was made.")
    if len(set(paths := clean_paths(file.paths))) < len(paths):
        ((name, count),) = Counter(paths).most_common(1)
        log.warning("%s: %s is the path of %d rows, which the result cannot tell apart.", path, name, count)
    return file, zero


def read_gallery(path: Path) -> TemplateFile:
    """Read a gallery without its zero templates, and with its subjects under a manifest's rules."""
    file, zero = read_unlabelled(path)
    if (subjects := clean_subjects(file.subjects, file.is_from_embed)) != file.subjects:
        file = replace(file, subjects=subjects)
    if zero:
        file = take_entries(file, [row for row in range(len(file.paths)) if row not in zero])
    if unknown := file.subjects.count(""):
        text = "%s: %d of %d entries have no subject. The decision for a match with one is its path."
        log.warning(text, path, unknown, len(file.paths))
    return file
