"""Landmarks, from `.txt` and `.pts` files or from the user's model."""

import re
from collections.abc import Iterable
from pathlib import Path
from unicodedata import normalize

import numpy as np
import torch
from torch import Tensor

from earsweep.alignment.user_model import UserModel
from earsweep.core.errors import EarsweepError
from earsweep.core.limits import MAX_TEXT_BYTES
from earsweep.data.table import read_text
from earsweep.imaging.image import UnusableImage
from earsweep.store.fingerprint import file_fingerprint, fingerprint


def _numbers(line: str) -> list[float]:
    """Parse a line such as `12.5 30`, `12.5,30` or `12,5;30`. Returns [] if it holds anything but numbers."""
    cells = [cell for piece in re.split(r"[;|\s]+", line) if (cell := piece.strip(",\"'"))]
    cells = cells[0].split(",") if len(cells) == 1 else [cell.replace(",", ".") for cell in cells]
    try:
        return [float(cell.strip("\"'").replace("\N{MINUS SIGN}", "-")) for cell in cells]
    except ValueError:
        return []


def _origin(file: Path) -> int:
    """Return the coordinate of the first pixel. The `.pts` format comes from MATLAB, and counts from 1."""
    return int(file.suffix.lower() == ".pts")


def landmarks_fingerprint(files: Iterable[Path | None]) -> str:
    """Return a digest of landmark files. It includes an origin of 1, which earlier releases took for 0."""

    def digest(file: Path) -> str:
        found = file_fingerprint(file, MAX_TEXT_BYTES)
        return f"{found} from 1" if found and _origin(file) else found

    return fingerprint(file and digest(file) for file in files)


def read_landmarks(file: Path) -> np.ndarray:
    """Read [K, 2] x and y, with the first pixel at 0.

    The file may also hold an `x y` header, a count, comments and `.pts` framing.
    """
    try:
        text = read_text(file, MAX_TEXT_BYTES)
    except (OSError, EarsweepError) as error:
        reason = getattr(error, "strerror", None) or str(error).removeprefix(f"{file}: is ")
        raise UnusableImage(f"landmarks {file.name}: {reason}") from error
    text = normalize("NFKC", text)
    # A comment starts with #, but so do a spreadsheet's #N/A and #DIV/0!, which must not pass for one.
    lines = [re.sub(r"#(?![A-Z]+[/!?]).*", "", line).strip("{}; ,\t") for line in text.splitlines()]
    names = ["".join(re.findall(r"\w", line.lower())) for line in lines]
    header = next((index for index, name in enumerate(names) if name in ("xy", "yx")), -1)
    points: list[list[float]] = []
    stated = None
    for number, line in enumerate(lines[header + 1 :], header + 2):
        values = _numbers(line)
        if len(values) == 2 and np.isfinite(values).all():
            points.append(values[::-1] if header >= 0 and names[header] == "yx" else values)
        elif not points and stated is None and (count := re.fullmatch(r"(?:n_points\s*:\s*)?(\d+)", line)):
            stated = int(count[1])
        elif line and not line.startswith("version") and names[number - 1] not in ("xy", "yx"):
            raise UnusableImage(f"landmarks {file.name}, line {number}: expected x and y")
    if stated not in (None, len(points)):
        raise UnusableImage(f"landmarks {file.name}: {len(points)} points, but it says {stated}")
    return np.array(points).reshape(-1, 2) - _origin(file)


def predict_landmarks(model: UserModel, pixels: Tensor) -> np.ndarray:
    """Return [B, K, 2] x and y as fractions of the frame, from the model's points or its heat maps."""
    output = model(pixels).cpu()
    if output.ndim == 4:
        height, width = output.shape[2:]
        peaks = output.flatten(2).argmax(2)
        return torch.stack([(peaks % width + 0.5) / width, (peaks // width + 0.5) / height], 2).numpy()
    if output.ndim == 2 and output.shape[1] % 2 == 0:
        output = output.unflatten(1, (-1, 2))
    if output.ndim != 3 or output.shape[2] != 2:
        raise EarsweepError(
            f"{model.name}: gives {list(output.shape)}. A landmark model must give points [B, K, 2] "
            "or heat maps [B, K, H, W]."
        )
    points = output.numpy()
    in_pixels = np.abs(points).max((1, 2), keepdims=True, initial=0) > 2
    return np.where(in_pixels, (points + 0.5) / model.size, points)
