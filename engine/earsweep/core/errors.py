"""The one error that bad input raises, and help with wording it."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class EarsweepError(Exception):
    """Something the user can put right. The message names the file, the cause and the remedy."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that names the closest known names; empty if there are none."""
    close = get_close_matches(name, list(known), n=3, cutoff=0)
    return f" Nearest: {', '.join(close)}." if close else ""


def first_line(error: BaseException) -> str:
    """What a library's error says, without its stack or advice."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def missing_extra(what: str, extra: str) -> EarsweepError:
    return EarsweepError(f"{what} is not installed. In the earsweep checkout, run: pip install '.[{extra}]'")


@contextmanager
def explained_os_errors(out: object = None) -> Iterator[None]:
    """Turn a full disk, a read-only folder and their like into an `EarsweepError`."""
    try:
        yield
    except OSError as error:
        where = error.filename or out or "earsweep"
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise EarsweepError(
                f"{out or where}: the disk is full ({error.strerror}). Finished work is kept: "
                "free some space and run the same command again."
            ) from error
        raise EarsweepError(
            f"{where}: {error.strerror or first_line(error)}. Check the path and its permissions."
        ) from error
