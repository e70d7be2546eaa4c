"""The limits on input sizes. Each lies well above the sizes of published data sets."""

from pathlib import Path
from stat import S_ISREG

from earsweep.core.memory import format_bytes

MAX_PIXELS = 150_000_000  # of one image
MAX_IMAGE_BYTES = 10**9
MAX_IMAGES = 5_000_000
MAX_EMBEDDED_IMAGES = 100_000_000  # `embed` compares no images, and holds only their names
MAX_TABLE_BYTES = 4 * 10**9  # a manifest, a pair list or a score file
MAX_TEXT_BYTES = 10**7  # a config, or one image's landmarks or annotations
MIN_IMAGES_FOR_PROCESSES = 2048  # for fewer, starting the readers costs more than it saves


def excess(size: int, max_bytes: int) -> str | None:
    """Return the reason for not reading a file of this size, or None."""
    return f"larger than the limit of {format_bytes(max_bytes)}" if size > max_bytes else None


def size_error(path: Path, max_bytes: int) -> str | None:
    """Return why a file must not be read (too large, or a pipe or device that may never end), or None."""
    status = path.stat()
    if not S_ISREG(status.st_mode):
        return "not a regular file"
    return excess(status.st_size, max_bytes)
