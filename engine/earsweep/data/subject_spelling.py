"""Find subjects that two files spell in different ways."""

import re
from collections.abc import Iterable

from earsweep.core.errors import EarsweepError
from earsweep.data.labels import value_key


def _plain(subject: str) -> str:
    """Apply `value_key`, also to the numbers within a name, so that `s07` is `s7`."""
    return re.sub(r"(?<=\d)\.0+$|(?<!\d)0+(?=\d)", "", value_key(subject))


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
