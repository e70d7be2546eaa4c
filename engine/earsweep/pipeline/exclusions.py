"""What a figure may leave out, and what it must: skipped images, and the people of a model's training."""

import logging
from collections.abc import Collection, Container, Sequence
from dataclasses import replace
from itertools import compress

from earsweep.core.errors import EarsweepError
from earsweep.data.labels import UNLABELLED
from earsweep.data.reading import read_data
from earsweep.data.samples import Samples
from earsweep.settings.shared import DataSettings
from earsweep.settings.sweeping import SweepSettings
from earsweep.store.overlap import TrainingOverlap

log = logging.getLogger(__name__)

FEW_SKIPPED = 5  # images, which any set may lose


def require_few_skipped(usable: Samples, max_share: float) -> None:
    """Raise if too many images failed, since those that are left tend to be the easy ones.

    An image that has no subject is no failure, and does not count.
    """
    failed = [each for each in usable.skipped if each.reason not in UNLABELLED]
    total = len(usable) + len(failed)
    if len(failed) > FEW_SKIPPED and len(failed) / total > max_share:
        path, reason = failed[0]
        share = -(-100 * len(failed) // total) / 100
        raise EarsweepError(
            f"{usable.source}: {len(failed):,} of {total:,} images cannot be used, such as {path} "
            f"({reason}). A figure for the rest could flatter. Fix them, or add --max-skipped {share:g} to "
            "accept that."
        )


def people_with(samples: Samples, digests: Collection[str]) -> set[str]:
    """Return the people who have an image with one of these digests."""
    found = (digest in digests for digest in samples.digests.values()) if digests else ()
    return set(compress(samples.persons, found)) - {""}


def filtered_people_with(settings: DataSettings, samples: Samples, digests: Collection[str]) -> set[str]:
    """Like `people_with`, for the images of the same people that `--where` and its like have left out."""
    if not digests or not samples.filtered:
        return set()
    unfiltered = replace(settings, where=(), one_per=None, min_sessions=None, expect=())
    everyone, people = read_data(unfiltered, labelled=False), set(samples.persons)
    listed = enumerate(zip(everyone.paths, everyone.persons, strict=True))
    rows = [row for row, (path, person) in listed if path in samples.filtered and person in people]
    return people_with(everyone.take(rows), digests) if rows else set()


def measured_rows(
    samples: Samples, trained: Container[str], include: bool
) -> tuple[Sequence[int], TrainingOverlap]:
    """Return the rows to measure: all but those of the `trained` people, unless they are to be included."""
    rows = [row for row, person in enumerate(samples.persons) if person not in trained]
    if not (count := len(samples) - len(rows)):
        return rows, TrainingOverlap()
    if include:
        rows, overlap = list(range(len(samples))), TrainingOverlap(included=count)
    elif len({samples.columns["subject"][row] for row in rows}) < 2:
        raise EarsweepError(
            f"{samples.source}: the model was fitted or trained on the people of {count:,} of these "
            f"{len(samples):,} images, so any figure would be too good. Give images of other people, or add "
            "--include-training."
        )
    else:
        overlap = TrainingOverlap(left_out=count)
    log.warning("%s", *overlap.notices(samples.source))
    return rows, overlap


def swept_rows(
    samples: Samples, trained: Container[str], settings: SweepSettings
) -> tuple[list[int], TrainingOverlap]:
    """Apply all of this, and the filters, to a store or a template file. Rows without a subject go too."""
    require_few_skipped(samples, settings.max_skipped)
    rows = [row for row in samples.matching(settings) if samples.columns["subject"][row]]
    measured, overlap = measured_rows(samples.take(rows), trained, settings.include_training)
    return [rows[index] for index in measured], overlap
