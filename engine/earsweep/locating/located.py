"""Turn detections into the lines of a manifest, and draw them for a contact sheet."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps

from earsweep.alignment.sheets import FALLBACK, OUTLINE, contact_sheet
from earsweep.data.boxes import BOX, FRAME
from earsweep.data.manifest import manifest_cells
from earsweep.data.samples import SIDES, Samples, evenly_spaced
from earsweep.imaging.boxes import Corners
from earsweep.imaging.image import read_image
from earsweep.locating.heads import EAR, EYE_RADII
from earsweep.locating.locator import Detection
from earsweep.locating.people import people
from earsweep.locating.search import Searched

Line = dict[str, str]

_EYE_COLUMNS = ("x", "y", "radius", "corner_distance")
_SHOWN, _THUMBNAIL = 48, 192  # photographs on the contact sheet, and their side


def _corners(found: Detection, frame: Corners, margin: float = 0) -> Corners:
    left, right = (round(found.x + sign * found.width * (0.5 + margin)) for sign in (-1, 1))
    top, bottom = (round(found.y + sign * found.height * (0.5 + margin)) for sign in (-1, 1))
    left, top = max(left, frame[0]), max(top, frame[1])
    return left, top, max(left + 1, min(right, frame[2])), max(top + 1, min(bottom, frame[3]))


def _position(found: Detection, frame: Corners, margin: float) -> Line:
    if found.kind == EAR:
        return dict(zip(BOX, map(str, _corners(found, frame, margin)), strict=True))
    radius = math.sqrt(found.width * found.height) / EYE_RADII
    # `--align eye` counts pixels' centres from 0.
    return {
        "x": f"{max(0, found.x - 0.5):.1f}",
        "y": f"{max(0, found.y - 0.5):.1f}",
        "radius": f"{radius:.2f}",
    }


@dataclass
class Located:
    """The detections of one kind that are confident enough, sorted by whose they are."""

    samples: Samples
    searched: Mapping[int, Searched]
    kind: int
    margin: float  # around an ear's box, as a share of it
    kept: dict[int, list[tuple[int, Detection]]] = field(default_factory=dict)  # row -> person, detection
    others: dict[int, list[tuple[int, Detection]]] = field(default_factory=dict)  # who do not get the label

    def choose(self, min_confidence: float) -> dict[int, str]:
        """Fill in `kept` and `others`. Return why each of the other photographs has no line."""
        reasons, noun = {}, "ear" if self.kind == EAR else "eye"
        sides = self.samples.columns.get("side")
        for row, own in self.searched.items():
            persons = people(
                [each for each in own.detections if each.confidence >= min_confidence], self.kind
            )
            numbered = [(number, each) for number, person in enumerate(persons, 1) for each in person]
            count = len(persons[0]) if persons and self.samples.columns["subject"][row] else len(numbered)
            self.kept[row], self.others[row] = numbered[:count], numbered[count:]
            # A line that names a side may have a subject for that side alone.
            if count == 2 and self.samples.has_subjects and sides and (side := SIDES.get(sides[row].lower())):
                self.kept[row] = [each for each in self.kept[row] if each[1].is_left == (side == "L")]
            if not count:
                reasons[row] = f"the largest person shows no {noun}" if numbered else f"no {noun} was found"
        return reasons

    def _header(self, with_labels: bool) -> list[str]:
        own = [*BOX, "side"] if self.kind == EAR else [*_EYE_COLUMNS[:3], "side", "person"]
        replaced = {"path", "subject", "confidence", *own, *BOX, FRAME, *_EYE_COLUMNS * (self.kind != EAR)}
        kept = [name for name in self.samples.columns if with_labels and name not in replaced]
        return ["path", *["subject"] * (with_labels and self.samples.has_subjects), *own, "confidence", *kept]

    def table(self, folder: Path, of_others: bool) -> tuple[list[str], list[list[str]]]:
        """Return the header and the lines of a manifest in `folder`. The others get none of DATA's labels."""
        samples, header, lines = self.samples, self._header(not of_others), []
        cells_of, persons = manifest_cells(samples, folder), samples.persons
        for row, own in (self.others if of_others else self.kept).items():
            for number, found in own:
                line = cells_of(row) | _position(found, self.searched[row].frame, self.margin)
                line |= {"side": "L" if found.is_left else "R", "confidence": f"{found.confidence:.3f}"}
                if self.kind != EAR:
                    line["person"] = ("" if of_others else persons[row]) or f"{samples.paths[row]} {number}"
                    line["subject"] = line["subject"] and f"{line['person']}-{line['side']}"
                lines.append([line[name] for name in header])
        return header, lines

    def _cell(self, row: int, bit_depth: int | None) -> Image.Image:
        """Draw a photograph with its boxes, and beside it close-ups of the first two that are kept."""
        image, half = read_image(self.samples.files[row], bit_depth), _THUMBNAIL // 2
        pen, cell = ImageDraw.Draw(image), Image.new("RGB", (3 * half, _THUMBNAIL), "white")
        for colour, own in ((FALLBACK, self.others[row]), (OUTLINE, self.kept[row])):
            for _, found in own:
                width = max(1, round(found.height / 30))
                pen.rectangle(_corners(found, self.searched[row].frame), outline=colour, width=width)
                if found.kind != EAR:
                    pen.circle((found.x, found.y), found.height / EYE_RADII, outline=colour, width=width)
        cell.paste(ImageOps.pad(image, (_THUMBNAIL, _THUMBNAIL), color="white"))
        for index, (_, found) in enumerate(self.kept[row][:2]):
            reach = 0.75 * max(found.width, found.height)
            close_up = image.crop((found.x - reach, found.y - reach, found.x + reach, found.y + reach))
            cell.paste(close_up.resize((half, half)), (_THUMBNAIL, index * half))
            text = f"{'L' if found.is_left else 'R'} {found.confidence:.2f}"
            ImageDraw.Draw(cell).text(
                (_THUMBNAIL + 2, index * half), text, "white", stroke_width=1, stroke_fill=0
            )
        return cell

    def sheet(self, bit_depth: int | None) -> Image.Image:
        rows = [*self.searched]
        return contact_sheet([self._cell(rows[i], bit_depth) for i in evenly_spaced(len(rows), _SHOWN)], 6)
