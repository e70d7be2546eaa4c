"""How much the fan varies within a person, from the folders that `warp` wrote. Prints JSON.

Each gets `person.jpg`, with one person's canvases side by side. The AUC is that of the canvases' own pixels.
"""

import argparse
import json
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

import earsweep

SECTOR = 22.5  # degrees


def detail(canvas: np.ndarray) -> np.ndarray:
    grey = cv2.cvtColor(canvas, cv2.COLOR_RGB2GRAY).astype(np.float32)
    band = (cv2.GaussianBlur(grey, (0, 0), 2) - cv2.GaussianBlur(grey, (0, 0), 8))[::3, ::3].ravel()
    return band / max(np.linalg.norm(band), 1e-6)


def variation(folder: Path) -> dict[str, float]:
    stored = np.load(folder / "fans.npz")
    files, fans = [folder / Path(path).with_suffix(".png") for path in stored["path"]], stored["fan"]
    subjects = np.array([file.parent.name for file in files])
    people = [np.flatnonzero(subjects == name) for name in np.unique(subjects)]
    canvases = np.stack([np.asarray(Image.open(file)) for file in files])
    Image.fromarray(np.hstack(canvases[people[0][:12]])).save(folder / "person.jpg")

    right, down = (fans[:, 1] - fans[:, 0]).T
    start = np.degrees(np.arctan2(right, -down))
    areas = np.array([cv2.contourArea(fan[1:]) for fan in fans]) / 112**2
    pixels = np.stack([detail(canvas) for canvas in canvases])
    return {
        "start, deviation within a person": np.mean([start[rows].var(ddof=1) for rows in people]) ** 0.5,
        "start, over a sector off": np.mean(
            [x > SECTOR for r in people for x in abs(start[r] - np.median(start[r]))]
        ),
        "area, mean": areas.mean(),
        "area, deviation within a person": np.mean([areas[rows].var(ddof=1) for rows in people]) ** 0.5,
        "auc of the pixels": earsweep.evaluate(templates=pixels - pixels.mean(0), subjects=subjects).auc,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("canvases", type=Path, nargs="+")
    found = {str(folder): variation(folder) for folder in parser.parse_args().canvases}
    print(json.dumps(found, indent=1, default=float))


if __name__ == "__main__":
    main()
