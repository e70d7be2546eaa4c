"""Pool several templates of one subject into one."""

from dataclasses import replace
from typing import Any

import numpy as np

from earsweep.store.fingerprint import DIGEST_LENGTH, fingerprint
from earsweep.store.templates import TemplateFile


def pooled_entries(file: TemplateFile) -> list[dict[str, Any]] | None:
    """Return a pooled gallery's `about["pooled"]`. Another tool's key of that name does not count."""
    return file.about.get("pooled") if file.is_from_embed else None


def take_entries(file: TemplateFile, rows: list[int]) -> TemplateFile:
    """Return a gallery of these rows, pooled or not."""
    pooled = {"pooled": [entries[row] for row in rows]} if (entries := pooled_entries(file)) else {}
    return replace(file.take(rows), about={**file.about, **pooled})


def pool(templates: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sum of each group's templates at unit length, and the length that it had.

    The groups are numbered from 0, with no gaps.
    """
    order = np.argsort(groups, kind="stable")
    sums = np.add.reduceat(templates[order], np.flatnonzero(np.diff(groups[order], prepend=-1)))
    lengths = np.linalg.norm(sums, axis=1)
    return sums / lengths.clip(1e-30)[:, None], lengths


def template_digests(templates: np.ndarray) -> list[str]:
    """Return the digests by which a pool knows its members' [N, D] templates."""
    # In fp16, as a .mat file changes the dtype, and pooling that of an int8 gallery.
    return [fingerprint([row])[:DIGEST_LENGTH] for row in templates.astype(np.float16)]
