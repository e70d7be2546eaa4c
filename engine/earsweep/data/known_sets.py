"""Recognise public sets by their paths. To add one, write a function and list it in `KNOWN_SETS`."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from earsweep.core.errors import EarsweepError
from earsweep.data import ubipr

Parts = tuple[str, ...]  # a path below the root
Rows = dict[Parts, dict[str, str]]  # the cells of each image that has a subject

# It gets the root, the images and the number of folders that only wrap the set. {} means another set.
Recogniser = Callable[[Path, Sequence[Parts], int], Rows]

_UERC_SPLIT = re.compile(r"(train|test)[ _]dataset", re.IGNORECASE)
_CASIA_NAME = re.compile(r"S\d{4}[LR]\d\d\.\w+", re.IGNORECASE)
_CASIA_EYE = re.compile(r"(\d?)([LR])", re.IGNORECASE)  # the digit tells twins apart
_UFPR_NAME = re.compile(r"C(\d{4})_?S(\d+)\w*([LR])\.\w+", re.IGNORECASE)
_UBIRIS_SESSION = re.compile(r"Sessao_(\d+)", re.IGNORECASE)


def _eye(person: str, side: str) -> dict[str, str]:
    return {"subject": f"{person}-{side.upper()}", "person": person, "side": side.upper()}


def _ubipr(root: Path, images: Sequence[Parts], level: int) -> Rows:
    """`C12_S1_I3.jpg` beside its annotation."""
    if not all(ubipr.NAME.fullmatch(parts[-1]) for parts in images):
        return {}
    columns = ubipr.ubipr_columns([root.joinpath(*parts) for parts in images])
    return {parts: {name: cells[row] for name, cells in columns.items()} for row, parts in enumerate(images)}


def _uerc(root: Path, images: Sequence[Parts], level: int) -> Rows:
    """`Train Dataset/0001/01.png`. Each split numbers its subjects separately."""
    rows = {}
    for parts in images:
        if not (split := _UERC_SPLIT.fullmatch(parts[level])):
            return {}
        if len(parts) > level + 2:
            rows[parts] = {"subject": f"{split[1].lower()}/{parts[level + 1]}", "split": split[1].lower()}
    return rows


def _casia(root: Path, images: Sequence[Parts], level: int) -> Rows:
    """`001/L/S1001L01.jpg`. Each eye is a subject."""
    rows = {}
    if 2 * sum(bool(_CASIA_NAME.fullmatch(parts[-1])) for parts in images) > len(images):
        for parts in images:
            if len(parts) > 2 and (eye := _CASIA_EYE.fullmatch(parts[-2])):
                folders = parts[min(level, len(parts) - 3) : -2]  # each subset numbers its people separately
                rows[parts] = _eye("/".join(filter(None, (*folders, eye[1]))), eye[2])
    return rows


def _ufpr(root: Path, images: Sequence[Parts], level: int) -> Rows:
    """`periocularCropped/C0001S1I01L.jpg`. Each eye is a subject. The set's other folders hold both eyes."""
    rows = {}
    for parts in [parts for parts in images if "periocularCropped" in parts] or images:
        if not (name := _UFPR_NAME.fullmatch(parts[-1])):
            return {}
        rows[parts] = _eye(name[1], name[3]) | {"session": name[2]}
    return rows


def _ubiris_v1(root: Path, images: Sequence[Parts], level: int) -> Rows:
    """`Sessao_1/12/Img_12_1_3.jpg`."""
    rows = {
        parts: {"subject": parts[-2], "session": session[1]}
        for parts in images
        if len(parts) > 2
        and parts[-1].startswith("Img_")
        and (session := _UBIRIS_SESSION.fullmatch(parts[-3]))
    }
    if len(copies := sorted({parts[:-3] for parts in rows})) > 1:
        example = root.joinpath(*copies[0])
        raise EarsweepError(f"{root}: holds UBIRIS.v1 in several sizes. Give one as DATA, such as {example}.")
    return rows


KNOWN_SETS: dict[str, Recogniser] = {
    "UBIPr": _ubipr,
    "UERC": _uerc,
    "CASIA-Iris": _casia,
    "UFPR-Periocular": _ufpr,
    "UBIRIS.v1": _ubiris_v1,
}
