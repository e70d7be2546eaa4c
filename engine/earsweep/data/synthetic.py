"""Synthetic ears for the demo, tests and benchmarks. Accuracy on them says nothing about real ears."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

_CANVAS = (96, 136)
_TURN = np.linspace(0, 2 * np.pi, 48)


def draw_ear(subject: int, shot: int) -> Image.Image:
    """Draw one ear. The subject seeds the rim, folds and skin; the shot seeds pose, light, size and noise."""
    person, camera = np.random.RandomState([0, subject]), np.random.RandomState([1, subject, shot])
    skin = np.array([214, 164, 140]) * person.uniform(0.8, 1.05) * camera.uniform(0.8, 1.1)
    angle, zoom, shift = camera.normal(0, 0.09), camera.uniform(0.94, 1.05), camera.normal(0, 2, 2)
    pose = zoom * np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])

    def outline(size: float, wander: float) -> list[float]:
        waves = sum(person.normal(0, 0.13 / k) * np.cos(k * _TURN + person.uniform(0, 7)) for k in (2, 3, 4))
        points = size * (1 + waves)[:, None] * np.stack([35 * np.cos(_TURN), 55 * np.sin(_TURN)], 1)  # type: ignore[index]
        posed = (points + person.normal(0, wander, 2)) @ pose + np.divide(_CANVAS, 2) + shift
        return posed.ravel().tolist()

    def shade(light: float) -> tuple[int, ...]:
        return tuple(int(value) for value in np.clip(skin * light, 0, 255))

    image = Image.new("RGB", _CANVAS, shade(camera.uniform(0.45, 0.65)))
    pen = ImageDraw.Draw(image)
    # From the outside in: helix, scapha, antihelix, concha, canal.
    for size, wander, light in ((1, 0, 1), (0.8, 1.5, 0.72), (0.64, 3, 1.05), (0.4, 5, 0.6), (0.15, 7, 0.25)):
        pen.polygon(outline(size, wander), fill=shade(light))
    blurred = np.asarray(image.filter(ImageFilter.GaussianBlur(camera.uniform(0.8, 2))))
    noisy = np.clip(blurred + camera.normal(0, 4, (*blurred.shape[:2], 1)), 0, 255).astype(np.uint8)
    scale = camera.uniform(0.7, 1.2)
    return Image.fromarray(noisy).resize((round(_CANVAS[0] * scale), round(_CANVAS[1] * scale)))


def write_ears(folder: Path, subjects: int, shots: int) -> Path:
    """Write one folder of JPEGs per subject. The same call gives the same files."""
    for subject in range(1, subjects + 1):
        (folder / f"{subject:03d}").mkdir(parents=True, exist_ok=True)
        for shot in range(1, shots + 1):
            draw_ear(subject, shot).save(folder / f"{subject:03d}" / f"{shot}.jpg", quality=90)
    return folder
