"""Templates that are already made, as the input of a sweep."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np
import torch

from earsweep.core.device import to_device
from earsweep.core.errors import EarsweepError
from earsweep.data.layouts import label_images
from earsweep.data.samples import Samples
from earsweep.data.table import clean_path
from earsweep.features.layer import Layer, Sink
from earsweep.pipeline.inputs import Input, LoadedInput
from earsweep.settings.sweeping import SweepSettings
from earsweep.store.fingerprint import fingerprint
from earsweep.store.identity import InputIdentity
from earsweep.store.rows import Skipped
from earsweep.store.templates import TemplateFile, read_templates

INNER_PRODUCT = "inner-product"


class TemplateSource:
    """A layer source whose one layer is an array of templates."""

    def __init__(self, templates: np.ndarray, device: torch.device) -> None:
        self._templates = templates
        self._device = device
        self.layer = Layer("templates", "Template", templates.shape[1:], 0, 0, 0, 1, True, 0)

    def feed(self, layers: Sequence[Layer], samples: np.ndarray, start: int, sink: Sink) -> None:
        sink(self.layer, start, to_device(self._templates[samples], self._device))


def labelled_samples(
    file: TemplateFile, origin: Path, pattern: str | None = None
) -> tuple[Samples, list[int]]:
    """Return the samples that have a subject, and their rows. Paths stand in for missing `subjects`."""
    skipped = tuple(Skipped(*entry) for entry in file.about.get("skipped", ()))
    subjects = file.subjects
    if pattern or not any(subjects):
        images = [PurePosixPath(clean_path(path).lstrip("/")).parts for path in file.paths]
        try:
            found = label_images(origin, images, True, pattern).columns
        except EarsweepError as error:
            raise EarsweepError(
                f"{origin}: has no `subjects`, and its paths do not tell them. Add that array, "
                "or sweep it with --subject-pattern."
            ) from error
        by_path = dict(zip(found["path"], found["subject"], strict=True))
        subjects = [by_path.get("/".join(parts), "") for parts in images]
    samples = Samples(origin, "templates", {"path": file.paths, "subject": subjects}, skipped=skipped)
    blank = {row: "has no subject" for row, subject in enumerate(subjects) if not subject}
    return samples.without(blank), [row for row in range(len(samples)) if row not in blank]


class TemplateInput(Input):
    """A template file, whose templates are scored by their inner product."""

    def __init__(self, settings: SweepSettings, device: torch.device) -> None:
        super().__init__(settings, device)
        if settings.model or settings.centre or settings.align or settings.orient:
            raise EarsweepError(
                f"{settings.data}: templates are scored as they are. Leave out --model, --centre, "
                "--align and --orient."
            )
        file = read_templates(settings.data)
        labelled, rows = labelled_samples(file, settings.data, settings.subject_pattern)
        kept = labelled.matching(settings.where, settings.min_sessions)
        self.samples = labelled.only(kept)
        values = file.floats(np.array(rows)[kept])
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
