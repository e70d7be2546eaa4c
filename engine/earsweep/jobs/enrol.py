"""`enrol`: add templates to a gallery file, pool them, or remove subjects."""

import logging
from pathlib import Path, PurePosixPath

from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.data.labels import require_same_spelling
from earsweep.data.table import clean_labels
from earsweep.gallery.editing import delete_gallery, edit_gallery
from earsweep.gallery.enrolment import ALREADY, Gallery
from earsweep.jobs.results import EnrolResult
from earsweep.pipeline.templates import load_templates
from earsweep.settings.encoding import EnrolSettings
from earsweep.store.atomic import lock_output
from earsweep.store.rows import Skipped
from earsweep.store.templates import (
    read_templates,
    require_same_origin,
    require_template_suffix,
    write_templates,
)

log = logging.getLogger(__name__)


def _read_new(settings: EnrolSettings) -> tuple[Gallery, list[Skipped], set[str]]:
    """Read the templates to add. Also list the rows that cannot be used, and every subject on offer."""
    assert settings.templates
    loaded = load_templates(settings.templates, labels=settings.labels, subject=settings.subject)
    unusable = loaded.samples.skipped[len(loaded.file.about.get("skipped", ())) :]
    offered = set(loaded.samples.columns["subject"])
    if not (settings.subject or settings.labels):
        folders = [PurePosixPath(path).parent.name for path, _ in loaded.samples.skipped]
        offered.update(clean_labels([*loaded.file.subjects, *folders]))
    return Gallery.of_templates(settings.templates, loaded), list(unusable), offered


def _require_replacements(
    path: Path, removed: list[str], offered: set[str], new: Gallery, skipped: list[Skipped]
) -> None:
    """Raise if a subject would be removed although the templates that were to replace it are left out."""
    added = set(new.file.subjects)
    if lost := [name for name in removed if name not in added and (name in offered or not added)]:
        example = " ({}: {})".format(*skipped[0]) if skipped else ""
        raise EarsweepError(
            f"{new.path}: has no template that can replace `{lost[0]}`{example}, so {path} is not changed. "
            "Give other images, or --remove without TEMPLATES."
        )


def enrol(settings: EnrolSettings, progress: Progress) -> EnrolResult:
    """Change a gallery at one stroke. A second writer waits its turn."""
    path, remove = settings.gallery, clean_labels(settings.remove)
    require_template_suffix(path)
    new, skipped, offered = _read_new(settings) if settings.templates else (None, [], set())
    with lock_output(path, wait=True):
        if exists := path.exists():
            before = Gallery.of_file(path, read_templates(path))
        elif new:
            before = new.empty_like(path)
        else:
            raise EarsweepError(f"{path}: does not exist. Check the path.")
        rows = before.rows_without(remove)
        kept = before.take(rows)
        if new:
            require_same_origin(path, kept.file.origin, new.path, new.file.origin)
            require_same_spelling(path, kept.file.subjects, new.path, new.file.subjects)
            new, known = new.stored_as(kept).split_new(kept)
            skipped += known
            _require_replacements(path, remove, offered, new, skipped)
        new = new or kept.take([])
        if new.is_pooled and not (settings.pool or kept.is_pooled):
            raise EarsweepError(f"{new.path}: is pooled, and {path} is not. Add --pool.")
        added, removed = len(new.file.paths), len(before.file.paths) - len(rows)
        merges = bool(added) if kept.is_pooled else settings.pool
        after = kept.file
        if not added + len(rows):
            delete_gallery(path, before.file)
            log.info("%s: is deleted, since it has no entry left.", path)
        elif added or removed or merges:
            after = kept.joined(new, merges).file
            if exists:
                edit_gallery(path, before.file, None if merges else rows, after)
            else:
                write_templates(path, after)
    if others := [entry for entry in skipped if entry.reason.startswith(f"{ALREADY} as")]:
        log.warning("%d image(s) are not added. The first is %s: %s.", len(others), *others[0])
    return EnrolResult(path, added, removed, len(after.paths), len(set(after.subjects) - {""}), skipped)
