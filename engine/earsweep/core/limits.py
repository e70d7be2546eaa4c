"""The stated limits on input. Each lies well above what the field's sets hold."""

from pathlib import Path
from stat import S_ISREG

from earsweep.core.memory import format_bytes

MAX_PIXELS = 150_000_000  # of one image
MAX_IMAGE_BYTES = 10**9
MAX_IMAGES = 5_000_000
MAX_TABLE_BYTES = 4 * 10**9  # a manifest, a pair list or a score file
MAX_TEXT_BYTES = 10**7  # a config, or one image's landmarks or annotations


def size_error(path: Path, most: int) -> str | None:
    """Why the file must not be read, if so. A pipe or a device could be read for ever."""
    facts = path.stat()
    if not S_ISREG(facts.st_mode):
        return "not a regular file"
    return f"larger than the limit of {format_bytes(most)}" if facts.st_size > most else None
