"""`submission`: a template file as the features file of UERC 2026."""

import logging
from pathlib import Path

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.data.table import clean_path
from earsweep.settings.encoding import SubmissionSettings
from earsweep.store.atomic import atomic_write, claim_output
from earsweep.store.templates import read_templates

log = logging.getLogger(__name__)

FOLDER = "0"  # the one folder of the anonymised images


def submission(settings: SubmissionSettings, progress: Progress) -> Path:
    """Write a pickled dict from `folder/image` to its fp32 template, which is what the kit loads."""
    file = read_templates(settings.templates)
    if not file.has_paths:
        raise EarsweepError(
            f"{settings.templates}: has no `paths`, and the kit finds each template by its image."
        )
    failed = [path for path, _ in file.about.get("skipped", ())]
    if failed:  # the kit stops at an image that it cannot find
        log.warning("%d image(s) have no template, and get one of zeros, such as %s.", len(failed), failed[0])
    values = np.vstack([file.floats(), np.zeros((len(failed), file.templates.shape[1]), np.float32)])
    features: dict[str, np.ndarray] = {}
    for path, template in zip([*file.paths, *failed], values, strict=True):
        name = "/".join([FOLDER, *clean_path(path).split("/")][-2:])
        if features.setdefault(name, template) is not template:
            raise EarsweepError(f"{settings.templates}: two of its paths end in {name}. Embed one set only.")
    with claim_output(settings.out, settings.overwrite, ".npy"), atomic_write(settings.out) as stream:
        np.save(stream, np.array(features), allow_pickle=True)
    return settings.out
