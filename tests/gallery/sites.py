"""Synthetic templates of a site's people."""

from pathlib import Path

import numpy as np

from earsweep.store.templates import TemplateFile, as_stored, write_templates


def unit(values):
    return values / np.linalg.norm(values, axis=-1, keepdims=True)


def people(seed, count, images, values=24):
    """[count, images, values]. Some people are nearer to everyone, so scores are not independent."""
    random = np.random.default_rng(seed)
    centres = random.normal(size=(count, 1, values)) + random.exponential(0.4, (count, 1, 1))
    return unit(centres + 0.6 * random.normal(size=(count, images, values))).astype(np.float32)


def save(name, templates, prefix="s", dtype=np.float32, encoder="e", columns=None, **about):
    """Write [subjects, images, values] as `embed` would."""
    count, images, values = templates.shape
    subjects = [f"{prefix}{number}" for number in range(count) for _ in range(images)]
    paths = [f"{subject}/{row % images}.jpg" for row, subject in enumerate(subjects)]
    about["scale"] = scale = 127 if dtype == np.int8 else 1
    stored = as_stored(templates.reshape(-1, values), dtype, scale)
    write_templates(Path(name), TemplateFile(stored, paths, subjects, encoder, about, columns=columns or {}))
    return Path(name)
