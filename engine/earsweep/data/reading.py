"""Read a command's DATA argument into a table of samples."""

from dataclasses import replace
from pathlib import Path

from earsweep.core.errors import EarsweepError
from earsweep.data.folders import read_folder
from earsweep.data.manifest import read_manifest
from earsweep.data.pair_lists import has_labels, with_listed_subjects
from earsweep.data.samples import Samples, as_text
from earsweep.data.suffixes import image_suffixes
from earsweep.settings.shared import DataSettings, ProtocolSettings


def is_store(data: Path) -> bool:
    """Return whether the path is a Zarr folder, as a feature store is."""
    return data.is_dir() and (data.suffix == ".zarr" or (data / "zarr.json").exists())


def read_samples(data: Path, labelled: bool = True, pattern: str | None = None) -> Samples:
    """Read a folder of images or a manifest. No image is opened yet."""
    is_image = data.is_file() and data.suffix.lower() in image_suffixes()
    if is_image and not labelled:
        return Samples(data.parent, "one image", {"path": [as_text(data.name)], "subject": [""]}, [data])
    if is_store(data) or is_image:
        kind = "a feature store" if data.is_dir() else "one image"
        raise EarsweepError(f"{data}: is {kind}. Give a folder of images or a manifest CSV.")
    if data.is_dir():
        return read_folder(data, labelled, pattern)
    if data.exists():
        if pattern:
            raise EarsweepError(f"{data}: a manifest names its own subjects. Leave out --subject-pattern.")
        return read_manifest(data, labelled)
    raise EarsweepError(f"{data}: no such file or folder. Give a folder of images or a manifest CSV.")


def _lacks_subjects(samples: Samples) -> bool:
    """Return whether samples that were read without `labelled` have no subjects to speak of."""
    subjects = set(samples.columns["subject"])
    return subjects == {""} or (samples.layout == "numbered files" and "" in subjects)


def read_data(settings: DataSettings, labelled: bool = True) -> Samples:
    """Read the samples of a command's DATA that pass its filters.

    If DATA has no subjects and `--protocol` is a list with labels, the subjects follow from those.
    """
    listed = isinstance(settings, ProtocolSettings) and has_labels(protocol := settings.protocol)
    samples = read_samples(settings.data, labelled and not listed, settings.subject_pattern)
    if listed and _lacks_subjects(samples):
        blank = replace(samples, columns={**samples.columns, "subject": [""] * len(samples)})
        samples = with_listed_subjects(blank, protocol)
    elif listed and labelled and not all(samples.columns["subject"]):
        samples = read_samples(settings.data, True, settings.subject_pattern)
    return samples.only(samples.matching(settings))
