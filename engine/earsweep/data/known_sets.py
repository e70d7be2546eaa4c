"""Recognise public sets by their paths. To add one, write a function and list it in `KNOWN_SETS`."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

from earsweep.core.errors import EarsweepError
from earsweep.data import ubipr
from earsweep.data.listing import Listing, Parts

Cells = Mapping[str, str]  # one image's; images share them where they can
Rows = list[Cells]  # one for each image
NO_CELLS: Cells = {}  # of an image that has no subject

# It gets the images and the number of folders that only wrap the set. Rows with no cells mean another set.
Recogniser = Callable[[Listing, int], Rows]

_UERC_SPLIT = re.compile(r"(train|test)[ _]dataset", re.IGNORECASE)
_CASIA_NAME = re.compile(r"S\d{4}[LR]\d\d\.\w+", re.IGNORECASE)
_CASIA_EYE = re.compile(r"(\d?)([LR])", re.IGNORECASE)  # the digit tells twins apart
_UFPR_NAME = re.compile(r"C(\d{4})_?S(\d+)\w*([LR])\.\w+", re.IGNORECASE)
_UFPR_FOLDER = "periocularCropped"
_UBIRIS_SESSION = re.compile(r"Sessao_(\d+)", re.IGNORECASE)


def by_folder(images: Listing, label: Callable[[Parts], Cells]) -> Rows:
    """Give each image the cells that `label` gives its folder."""
    rows: Rows = []
    for folder in images.folders:
        rows += [label(folder.parts)] * len(folder.rows)
    return rows


def _eye(person: str, side: str) -> dict[str, str]:
    return {"subject": f"{person}-{side.upper()}", "person": person, "side": side.upper()}


def _ubipr(images: Listing, level: int) -> Rows:
    """`C12_S1_I3.jpg` beside its annotation."""
    if not all(ubipr.NAME.fullmatch(name) for _, name in images):
        return []
    return [ubipr.image_cells(Path(images.root, path)) for path in images.paths]


def _uerc(images: Listing, level: int) -> Rows:
    """`Train Dataset/0001/01.png`. Each split numbers its subjects separately."""

    def label(parts: Parts) -> Cells:
        split = _UERC_SPLIT.findall(parts[level])[0].lower()
        return {"subject": f"{split}/{parts[level + 1]}", "split": split} if parts[level + 1 :] else NO_CELLS

    is_uerc = all(each.parts[level:] and _UERC_SPLIT.fullmatch(each.parts[level]) for each in images.folders)
    return by_folder(images, label) if is_uerc else []


def _casia(images: Listing, level: int) -> Rows:
    """`001/L/S1001L01.jpg`. Each eye is a subject."""

    def label(parts: Parts) -> Cells:
        if len(parts) < 2 or not (eye := _CASIA_EYE.fullmatch(parts[-1])):
            return NO_CELLS
        folders = parts[min(level, len(parts) - 2) : -1]  # each subset numbers its people separately
        return _eye("/".join(filter(None, (*folders, eye[1]))), eye[2])

    rows = by_folder(images, label)
    is_casia = any(rows) and 2 * sum(bool(_CASIA_NAME.fullmatch(name)) for _, name in images) > len(images)
    return rows if is_casia else []


def _ufpr(images: Listing, level: int) -> Rows:
    """`periocularCropped/C0001S1I01L.jpg`. Each eye is a subject. The set's other folders hold both eyes."""
    has_others = any(_UFPR_FOLDER in folder.parts for folder in images.folders)
    rows: Rows = []
    for folder, name in images:
        if has_others and _UFPR_FOLDER not in folder.parts:
            rows.append(NO_CELLS)
        elif found := _UFPR_NAME.fullmatch(name):
            rows.append(_eye(found[1], found[3]) | {"session": found[2]})
        else:
            return []
    return rows


def _ubiris_v1(images: Listing, level: int) -> Rows:
    """`Sessao_1/12/Img_12_1_3.jpg`."""
    rows = [NO_CELLS] * len(images)
    copies = set()
    for folder in images.folders:
        if len(folder.parts) > 1 and (session := _UBIRIS_SESSION.fullmatch(folder.parts[-2])):
            for row, name in zip(folder.rows, images.names(folder), strict=True):
                if name.startswith("Img_"):
                    rows[row] = {"subject": folder.parts[-1], "session": session[1]}
                    copies.add(folder.parts[:-2])
    if len(copies) > 1:
        remedy = f"Give one as DATA, such as {images.place(*min(copies))}."
        raise EarsweepError(f"{images.root}: holds UBIRIS.v1 in several sizes. {remedy}")
    return rows


KNOWN_SETS: dict[str, Recogniser] = {
    "UBIPr": _ubipr,
    "UERC": _uerc,
    "CASIA-Iris": _casia,
    "UFPR-Periocular": _ufpr,
    "UBIRIS.v1": _ubiris_v1,
}
