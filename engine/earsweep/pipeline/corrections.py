"""Notice labels that have been corrected since a run was swept."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.data.reading import read_samples
from earsweep.data.samples import Samples
from earsweep.data.suffixes import is_archive
from earsweep.pipeline.inputs import has_templates, read_swept_templates
from earsweep.pipeline.stored_settings import run_settings
from earsweep.store.run import RunFolder


def _current_samples(run: RunFolder) -> Samples | None:
    """Read the run's manifest or template file again, if it has one that can still be read."""
    with suppress(EarsweepError, OSError):
        settings = run_settings(run, {})
        if has_templates(settings):
            return read_swept_templates(settings).samples
        if settings.data.is_file() and not is_archive(settings.data.name):
            return read_samples(settings.data)
    return None


def corrected_columns(run: RunFolder, fixed: Iterable[str] = ()) -> dict[str, np.ndarray]:
    """Return the columns that are new or have changed, for the run's samples.

    Raise if one of them is `fixed` or decides the pairs, since the run's figures are then out of date.
    """
    stored, samples = run.trials().columns, _current_samples(run)
    rows = {path: row for row, path in enumerate(samples.paths if samples else ())}
    if not samples or not rows.keys() >= set(paths := stored["path"].tolist()):
        return {}
    order = [rows[path] for path in paths]
    current = {
        name: np.array(cells)[order] for name, cells in {**samples.columns, "person": samples.persons}.items()
    }
    changed = {
        name: cells for name, cells in current.items() if not np.array_equal(cells, stored.get(name, ()))
    }
    identity = run.identity()
    sides = ["side"] * (identity.orient == "labels" and identity.size is not None)
    for name in ("subject", *sides, *(identity.same or ()), *(identity.different or ()), *fixed):
        if name in changed:
            raise EarsweepError(
                f"{run.path}: the column `{name}` has changed since it was swept, so its figures are out of "
                "date. Run its `sweep` command again, with --overwrite if it asks for that."
            )
    return changed
