"""Read a command's DATA argument into a table of samples."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from earsweep.core import limits
from earsweep.core.errors import EarsweepError
from earsweep.data.annotations import with_annotations
from earsweep.data.files import File, Files
from earsweep.data.labels import NO_SUBJECT, known_subjects, placeholders
from earsweep.data.layouts import label_listing
from earsweep.data.manifest import read_manifest
from earsweep.data.pair_lists import has_labels, with_listed_subjects
from earsweep.data.remote import RemoteFile, open_url
from earsweep.data.samples import Samples, as_text
from earsweep.data.sources import archive_images, folder_images
from earsweep.data.suffixes import is_archive, is_image
from earsweep.settings.parse import is_url
from earsweep.settings.shared import DataSettings, ProtocolSettings
from earsweep.store.inputs import protect_images

_GIVE = "Give a folder of images or a manifest CSV, or a .tar or .zip."


def is_store(data: Path) -> bool:
    """Return whether the path is a Zarr folder, as a feature store is."""
    return data.is_dir() and (data.suffix == ".zarr" or (data / "zarr.json").exists())


def _one_image(folder: Path | str, name: str, files: Sequence[File]) -> Samples:
    return Samples(folder, "one image", {"path": [as_text(name)], "subject": [""]}, files)


def _read_url(url: str, labelled: bool | None, pattern: str | None, limit: int) -> Samples:
    found = open_url(url)
    info = found.info()
    is_file = info["type"] == "file"
    if is_file and is_archive(found.name):
        return replace(label_listing(*archive_images(found, limit), labelled, pattern), source=url)
    if is_file and is_image(found.name):
        if labelled is not False:
            raise EarsweepError(f"{url}: is one image. {_GIVE}")
        found = found._replace(problem=limits.excess(info["size"] or 0, limits.MAX_IMAGE_BYTES) or "")
        files = Files(RemoteFile._make, [found], found.store.suits_processes)
        return _one_image(url.partition("?")[0].rpartition("/")[0], found.name, files)
    # A web server's index, and an object store's marker of a folder, count as files.
    if is_file and "." in found.name and not url.endswith("/"):
        remedy = "A URL may name a folder, a .tar, a .zip or one image. A manifest has to be on disk."
        raise EarsweepError(f"{url}: is neither an image nor an archive. {remedy}")
    return label_listing(*folder_images(found, limit), labelled, pattern)


def _list_samples(data: Path | str, labelled: bool | None, pattern: str | None, limit: int) -> Samples:
    if isinstance(data, str) and data.startswith("file:///"):
        data = unquote(data.removeprefix("file://"))
    if isinstance(data, str) and is_url(data):
        return _read_url(data, labelled, pattern, limit)
    data = Path(data)
    is_one_image = data.is_file() and is_image(data.name)
    if is_one_image and labelled is False:
        return _one_image(data.parent, data.name, [data])
    if is_store(data) or is_one_image:
        raise EarsweepError(f"{data}: is {'a feature store' if data.is_dir() else 'one image'}. {_GIVE}")
    if not data.exists():
        raise EarsweepError(f"{data}: no such file or folder. {_GIVE}")
    if data.is_dir():
        return label_listing(*folder_images(data, limit), labelled, pattern)
    if is_archive(data.name):
        return label_listing(*archive_images(data, limit), labelled, pattern)
    if data.suffix.lower() in (".json", ".yaml"):
        remedy = "Give the folder of images as DATA, and COCO's file or the folder of labels as --boxes."
        raise EarsweepError(f"{data}: seems to hold annotations, which name no subjects. {remedy}")
    if pattern:
        raise EarsweepError(f"{data}: a manifest names its own subjects. Leave out --subject-pattern.")
    return read_manifest(data, labelled, limit)


def _with_known_subjects(samples: Samples, required: bool) -> Samples:
    """Skip the images whose subject is a placeholder. If all are, the samples have no subjects."""
    given = samples.columns["subject"]
    subjects = known_subjects(samples.source, given, samples.paths)
    samples = replace(samples, columns={**samples.columns, "subject": subjects})
    if not samples.has_subjects and required:
        cause = f"every subject is a placeholder for unknown, such as `{given[0]}`"
        raise EarsweepError(f"{samples.source}: {cause}. Give the images their subjects.")
    if all(subjects) or not samples.has_subjects:
        return samples
    return samples.without({row: NO_SUBJECT for row, subject in enumerate(subjects) if not subject})


def read_samples(
    data: Path | str, labelled: bool | None = True, pattern: str | None = None, *, limit: int | None = None
) -> Samples:
    """List a folder, an archive, a folder of shards or a manifest. No image is opened yet.

    Args:
        data: A path, or as text a URL.
        labelled: True if every sample needs a subject, and False to keep all images, with any subjects as
            they are written. None is True where the data has subjects, and otherwise leaves each empty.
        pattern: `--subject-pattern`.
        limit: The most images that are accepted. Default: `limits.MAX_IMAGES`.
    """
    samples = _list_samples(data, labelled, pattern, limits.MAX_IMAGES if limit is None else limit)
    protect_images(samples.files)
    return samples if labelled is False else _with_known_subjects(samples, required=bool(labelled))


def _lacks_subjects(samples: Samples) -> bool:
    """Return whether samples that were read without `labelled` have no subjects to speak of."""
    subjects = set(samples.columns["subject"])
    is_partly_numbered = samples.layout == "numbered files" and "" in subjects
    return is_partly_numbered or subjects == placeholders(subjects, "subject")


def read_data(settings: DataSettings, labelled: bool | None = True, *, limit: int | None = None) -> Samples:
    """Read the samples of a command's DATA that pass its filters. `read_samples` explains the arguments.

    If DATA has no subjects and `--protocol` is a list with labels, the subjects follow from those.
    """
    read = partial(read_samples, settings.data, pattern=settings.subject_pattern, limit=limit)
    if isinstance(settings, ProtocolSettings) and has_labels(settings.protocol):
        samples = read(False)
        if _lacks_subjects(samples):
            blank = replace(samples, columns={**samples.columns, "subject": [""] * len(samples)})
            samples = with_listed_subjects(blank, settings.protocol)
        elif labelled is not False:
            is_complete = all(samples.columns["subject"])
            samples = _with_known_subjects(samples, required=True) if is_complete else read(labelled)
    else:
        samples = read(labelled)
    if settings.boxes:
        samples = with_annotations(samples, settings.boxes, settings.box_label or ())
    elif settings.box_label:
        raise EarsweepError("--box-label chooses among the annotations of --boxes. Give that too.")
    has_filters = settings.where or settings.one_per or settings.min_sessions or settings.expect
    return samples.only(samples.matching(settings)) if has_filters else samples
