"""Find the archive members that paths such as `shard.tar/ann/1.jpg` name, in a manifest or a report."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from earsweep.core import limits
from earsweep.data.archives import list_archive
from earsweep.data.members import Extent, Member
from earsweep.data.samples import as_text
from earsweep.data.suffixes import is_archive

ARCHIVE_IN_PATH = re.compile(r"\.(?:tar|zip)[/\\]", re.IGNORECASE)


def home_of(data: Path) -> Path:
    """Return what the paths of DATA's samples start from: the folder, the archive, or a manifest's folder."""
    return data if data.is_dir() or is_archive(data.name) else data.parent


def find_members(files: Iterable[Path]) -> dict[Path, Member]:
    """Return the member for each of the paths that leads into an archive. Each archive is listed once."""
    is_file = cache(lambda text: Path(text).is_file())
    wanted: dict[str, dict[Path, str]] = defaultdict(dict)
    for file in files:
        text = file.as_posix()
        for end in (found.end() for found in ARCHIVE_IN_PATH.finditer(text)):
            if is_file(text[: end - 1]):
                wanted[text[: end - 1]][file] = text[end:]
    found = {}
    for archive, names in wanted.items():
        members = list_archive(Path(archive), limits.MAX_EMBEDDED_IMAGES)[1]
        rows = {as_text(name): row for row, name in enumerate(members.names)}
        for file, name in names.items():
            absent = Member(members.archives[0], name, Extent(), "not in its archive")
            found[file] = members[rows[name]] if name in rows else absent
    return found
