"""What the cells of a column mean: which spellings are one value, and which say that nobody knows."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal
from pathlib import Path

from earsweep.core.errors import EarsweepError
from earsweep.data.table import clean_label

# Why an image is skipped for lack of a label.
UNLABELLED = NO_SUBJECT, NO_FOLDER, NO_MATCH = (
    "has no subject",
    "not in a subject's folder",
    "does not match --subject-pattern",
)

_GENUINE = "1 true t yes y genuine mated match target same"
_IMPOSTOR = (
    "0 -1 false f no n impostor imposter nonmated non-mated nonmatch non-match mismatch nontarget non-target "
    "different"
)
_CLASSES = dict.fromkeys(_GENUINE.split(), True) | dict.fromkeys(_IMPOSTOR.split(), False)
_WHOLE = re.compile(r"([+-]?)0*(\d+)(?:\.0*|,00?)?")
_SCIENTIFIC = re.compile(r"-?\d(\.\d+)?e\+[01]\d")  # as `numpy.savetxt` writes any number
_NEGATIVE = re.compile(r"-\d+([.,]\d+)?")
_SENTINEL = re.compile(r"-(1|99+)")
_PLACEHOLDERS = frozenset(
    {"", "?", "??", "???", "-", "--", "n/a", "n.a", "#n/a", "<na>", "null", "(null)", "\\n"}
    | {"unknown", "<unknown>", "(unknown)", "_unknown", "unidentified", "unlabeled", "unlabelled"}
    | {"undefined", "missing", "#ref!", "#value!", "#div/0!", "#name?", "#null!", "#num!"}
)
# Every image has each of these, so `none` is no answer, as it is for `occlusion`.
_TRAITS = ("side", "session", "gender", "sex", "ethnicity", "race", "age", "camera")


def value_key(cell: str, column: str = "") -> str:
    """Reduce a cell to what tells values apart: not case, spacing, a full stop or a number's form."""
    if not (cell.isascii() and cell.isalnum()):  # spares most of a set's millions of subjects this work
        cell = unicodedata.normalize("NFKC", clean_label(cell)).replace("\N{MINUS SIGN}", "-")
    key = cell.casefold().rstrip(".,;")
    if _SCIENTIFIC.fullmatch(key):
        key = format(Decimal(key), "f")
    if whole := _WHOLE.fullmatch(key):
        return f"-{whole[2]}" if whole[1] == "-" and whole[2] != "0" else whole[2]
    return key[0] if column == "side" and key in ("left", "right") else key


def class_of(label: str) -> bool | None:
    """Return whether a pair's label means genuine, or None if it names no class."""
    return _CLASSES.get(value_key(re.sub(r"(?i)\.0*e\+0+\s*$", "", label)))  # any exponent of zero


def _is_name(word: str, spellings: Collection[str]) -> bool:
    """Tell whether `NA` or `na` stands among words of its own length and letter case, as initials do."""
    in_its_case = str.isupper if word.isupper() else str.islower
    alike = sum(other.isalpha() and len(other) == len(word) and in_its_case(other) for other in spellings)
    return 2 * alike > len(spellings) + 1


def _placeholders(keys: dict[str, str], column: str) -> set[str]:
    """Return the spellings that mean unknown. `keys` has each spelling of the column with its key."""
    numbers = set(keys.values()) - _PLACEHOLDERS - {"nan"}
    has_signs = numbers == {"-1", "1"} or any(
        _NEGATIVE.fullmatch(key) and not _SENTINEL.fullmatch(key) for key in numbers if key[0] == "-"
    )

    def is_placeholder(cell: str, key: str) -> bool:
        if key in ("na", "nan"):
            may_be_name = column not in _TRAITS and cell in ("NA", "na", "NAN")
            return not (cell.istitle() or (may_be_name and _is_name(cell, keys)))
        if key == "none":
            is_pythons = cell == "None" and sum(other[:1].isupper() for other in keys) == 1
            return is_pythons or column in ("subject", "person", *_TRAITS)
        return key in _PLACEHOLDERS or (not has_signs and bool(_SENTINEL.fullmatch(key)))

    return {cell for cell, key in keys.items() if is_placeholder(cell, key)}


def placeholders(cells: Iterable[str], column: str) -> set[str]:
    """Return the spellings in a column that mean that nobody knows, such as `-1`, `unknown` and `NaN`."""
    return _placeholders({cell: value_key(cell) for cell in set(cells)}, column)


def plain_values(cells: Sequence[str], column: str) -> list[str]:
    """Give each value of a column its commonest spelling, and "" where it is unknown. `left` becomes `L`."""
    counts = Counter(cells)
    keys = {cell: value_key(cell, column) for cell in sorted(counts, key=lambda cell: (-counts[cell], cell))}
    unknown = _placeholders(keys, column)
    spellings = {"l": "L", "r": "R"} if column == "side" else {}
    plain = {cell: "" if cell in unknown else spellings.setdefault(key, cell) for cell, key in keys.items()}
    return [plain[cell] for cell in cells]


def _differ_in_case_alone(spellings: Sequence[str]) -> bool:
    """Recognise `ann`, `Ann` and `ANN`. Codes such as `a` and `A`, or `xK3` and `Xk3`, may be two people."""
    word = spellings[0].lower()
    typed = {word, word.upper(), word.title(), word.capitalize()}
    return len(word) > 1 and typed.issuperset(spellings)


def known_subjects(source: Path | str, subjects: Sequence[str], paths: Sequence[str]) -> list[str]:
    """Return the subjects with "" for a placeholder, and with one spelling for `Ann` and `ann`.

    Raise where two spellings may be one subject or two, as `07` and `7` may.
    """
    counts = Counter(subjects)
    keys = {subject: value_key(subject) for subject in counts}
    renamed = dict.fromkeys(_placeholders(keys, "subject"), "")
    groups = defaultdict(list)
    for subject, key in keys.items():
        if subject not in renamed:
            groups[key.lstrip("0")].append(subject)
    alike = [spellings for spellings in groups.values() if len(spellings) > 1]
    rows = zip(subjects, paths, strict=True) if alike else ()
    in_own_folder = {subject for subject, path in rows if subject in path.split("/")[:-1]}
    for spellings in alike:
        if len(in_own_folder.intersection(spellings)) > 1 or not _differ_in_case_alone(spellings):
            cause = f"the subjects `{spellings[0]}` and `{spellings[1]}` differ only in how they are written"
            remedy = "Spell them alike if they are one subject, and otherwise rename one."
            raise EarsweepError(f"{source}: {cause} (letter case, zeros, spaces or punctuation). {remedy}")
        renamed |= dict.fromkeys(spellings, min(spellings, key=lambda each: (-counts[each], each)))
    return [renamed.get(subject, subject) for subject in subjects]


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
