"""Templates as the input of a sweep: a source with one layer."""

import torch

from earsweep.core.errors import EarsweepError
from earsweep.features.layer import TemplateSource
from earsweep.pipeline.exclusions import swept_rows
from earsweep.pipeline.inputs import Input, LoadedInput
from earsweep.pipeline.templates import LabelledTemplates, load_templates
from earsweep.settings.sweeping import SweepSettings
from earsweep.store.fingerprint import fingerprint
from earsweep.store.identity import InputIdentity
from earsweep.store.templates import is_template_file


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
        super().__init__(device)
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
