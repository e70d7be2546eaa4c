"""`enrol`: add templates to a gallery file, pool them, or remove subjects."""

import logging

from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.gallery.enrolment import ALREADY, Gallery
from earsweep.jobs.results import EnrolResult
from earsweep.pipeline.templates import load_templates
from earsweep.settings.encoding import EnrolSettings
from earsweep.store.atomic import atomic_remove, lock_output
from earsweep.store.rows import Skipped
from earsweep.store.shards import is_shard_folder, require_only_shards
from earsweep.store.templates import read_templates, require_library, require_same_origin, write_templates

log = logging.getLogger(__name__)


def _read_new(settings: EnrolSettings) -> tuple[Gallery, list[Skipped]]:
    """Read the templates to add, and list the rows that cannot be used."""
    assert settings.templates
    loaded = load_templates(settings.templates, labels=settings.labels, subject=settings.subject)
    unusable = loaded.samples.skipped[len(loaded.file.about.get("skipped", ())) :]
    return Gallery.of_templates(settings.templates, loaded), list(unusable)


def enrol(settings: EnrolSettings, progress: Progress) -> EnrolResult:
    """Change a gallery at one stroke. A second writer waits its turn."""
    path = settings.gallery
    require_library(path)
    new, skipped = _read_new(settings) if settings.templates else (None, [])
    with lock_output(path, wait=True):
        if path.exists():
            before = Gallery.of_file(path, read_templates(path))
        elif new:
            before = Gallery(path, new.emptied().file)
        else:
            raise EarsweepError(f"{path}: does not exist. Check the path.")
        kept = before.without(settings.remove) if settings.remove else before
        if new:
            require_same_origin(path, kept.file.origin, new.path, new.file.origin)
            new, known = new.stored_as(kept).unknown_to(kept)
            skipped += known
        new = new or kept.emptied()
        if new.is_pooled and not (settings.pool or kept.is_pooled):
            raise EarsweepError(f"{new.path}: is pooled, and {path} is not. Add --pool.")
        added = len(new.file.paths)
        removed = len(before.file.paths) - len(kept.file.paths)
        entries, subjects = len(kept.file.paths), set(kept.file.subjects)
        if not added + entries:
            if is_shard_folder(path):
                require_only_shards(path)
            atomic_remove(path)
            log.info("%s: is deleted, since it has no entry left.", path)
        elif added or removed or (settings.pool and not kept.is_pooled):
            after = kept.joined(new, settings.pool or kept.is_pooled).file
            write_templates(path, after)
            entries, subjects = len(after.paths), set(after.subjects)
    if others := [entry for entry in skipped if entry.reason.startswith(f"{ALREADY} as")]:
        log.warning("%d image(s) are not added. The first is %s: %s.", len(others), *others[0])
    return EnrolResult(path, added, removed, entries, len(subjects - {""}), skipped)
