"""Read a manifest CSV into a table of samples."""

import logging
from collections import defaultdict
from pathlib import Path

from earsweep.core import limits
from earsweep.core.errors import EarsweepError
from earsweep.data.samples import Samples
from earsweep.data.table import clean_label, clean_path, read_table

log = logging.getLogger(__name__)

PATH_COLUMNS = ("path", "mask", "landmarks")


def read_manifest(manifest: Path, labelled: bool = True) -> Samples:
    """Read a manifest with all its columns. Relative paths start from the manifest's folder."""
    columns: dict[str, list[str]] = defaultdict(list)
    seen: dict[str, int] = {}
    for line, row in read_table(manifest, ("path", "subject") if labelled else ("path",)):
        row.setdefault("subject", "")
        path = row["path"] = clean_path(row["path"])
        if seen.setdefault(path, line) != line:
            cause = f"{path} is on line {seen[path]} too, and would be compared with itself"
            raise EarsweepError(f"{manifest}, line {line}: {cause}. Remove one of the lines.")
        if len(seen) > limits.MAX_IMAGES:
            cause = f"lists more than the limit of {limits.MAX_IMAGES:,} images"
            raise EarsweepError(f"{manifest}: {cause}. Split it.")
        for name, cell in row.items():
            columns[name].append(cell if name in PATH_COLUMNS else clean_label(cell))
    if not columns:
        raise EarsweepError(f"{manifest}: has a header but no rows. Add one line per image.")
    alike: dict[str, str] = {}
    for subject in dict.fromkeys(columns["subject"]):
        if (other := alike.setdefault(subject.casefold().lstrip("0"), subject)) != subject:
            log.warning("%s: `%s` and `%s` count as two subjects. Is that meant?", manifest, other, subject)
            break
    return Samples(manifest, "manifest", dict(columns), [manifest.parent / path for path in columns["path"]])
