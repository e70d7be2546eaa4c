"""Read a command's DATA argument into a table of samples."""

from pathlib import Path

from earsweep.core.errors import EarsweepError
from earsweep.data.folders import SUFFIXES, read_folder
from earsweep.data.manifest import read_manifest
from earsweep.data.samples import Samples, as_text
from earsweep.settings.shared import DataSettings


def is_store(data: Path) -> bool:
    """Return whether the path is a Zarr folder, as a feature store is."""
    return data.is_dir() and (data.suffix == ".zarr" or (data / "zarr.json").exists())


def read_samples(data: Path, labelled: bool = True, pattern: str | None = None) -> Samples:
    """Read a folder of images or a manifest. No image is opened yet."""
    is_image = data.is_file() and data.suffix.lower() in SUFFIXES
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


def read_data(settings: DataSettings, labelled: bool = True) -> Samples:
    """Read the samples of a command's DATA that pass `--where` and `--min-sessions`."""
    samples = read_samples(settings.data, labelled, settings.subject_pattern)
    return samples.where(settings.where, settings.min_sessions)
