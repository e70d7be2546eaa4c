"""The exception that bad input raises, and helpers that build its messages."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from stat import S_ISDIR, S_ISREG


class EarsweepError(Exception):
    """A problem that the user can fix. The message names the file, the cause and the remedy."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that lists the closest known names, or "" if there are none."""
    close = get_close_matches(name, list(known), n=3, cutoff=0)
    return f" Nearest: {', '.join(close)}." if close else ""


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or the name of its type if it has no message."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def missing_extra(what: str, extra: str) -> EarsweepError:
    """Build the error that tells the user which extra installs a missing library."""
    return EarsweepError(f"{what} is not installed. In the earsweep checkout, run: pip install '.[{extra}]'")


def require_regular(path: str | Path) -> None:
    """Raise for a named pipe, a socket or a device, since opening or reading one may never end."""
    try:
        mode = Path(path).stat().st_mode
    except (OSError, ValueError):  # whoever opens it reports that
        return
    if not (S_ISREG(mode) or S_ISDIR(mode)):
        raise EarsweepError(f"{path}: is not a regular file, but a pipe or a device. Use a file on disk.")


def require_regular_tree(folder: Path) -> None:
    """Call `require_regular` on everything below a folder that a library will read."""
    for parent, _, names in os.walk(folder):
        for name in names:
            require_regular(Path(parent, name))


@contextmanager
def explained_os_errors(out: object = None) -> Iterator[None]:
    """Turn an `OSError`, such as a full disk or a read-only folder, into an `EarsweepError`."""
    try:
        yield
    except OSError as error:
        where = error.filename or out or "earsweep"
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = "Finished work is kept: free some space and run the same command again."
            raise EarsweepError(f"{out or where}: the disk is full ({error.strerror}). {remedy}") from error
        cause = error.strerror or first_line(error)
        raise EarsweepError(f"{where}: {cause}. Check the path and its permissions.") from error
