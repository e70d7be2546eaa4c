"""Find subjects that two files spell in different ways."""

import re
import unicodedata
from collections.abc import Iterable

from earsweep.core.errors import EarsweepError


def _plain(subject: str) -> str:
    """Drop what programs add to a name or take from it: case, zeros before a number, and `.0` after it."""
    text = unicodedata.normalize("NFKC", subject).casefold().rstrip(".,;")
    return re.sub(r"(?<!\d)0+(?=\d)", "", re.sub(r"(?<=\d)\.0+$", "", text))


def require_same_spelling(a: object, of_a: Iterable[str], b: object, of_b: Iterable[str]) -> None:
    """Raise if `b` has a subject that `a` has only in another spelling, such as `7` for `07`."""
    known = dict.fromkeys(of_a)
    if not (new := [subject for subject in dict.fromkeys(of_b) if subject not in known]):
        return
    spelled = {_plain(subject): subject for subject in known}
    if alike := [f"`{spelled[plain]}` and `{name}`" for name in new if (plain := _plain(name)) in spelled]:
        shown = ", ".join(alike[:5]) + (", ..." if len(alike) > 5 else "")
        raise EarsweepError(
            f"{a} and {b} spell {len(alike):,} subject(s) differently: {shown}. Each would count as two "
            "people. Spell them alike in both, or give different people clearly different names."
        )
