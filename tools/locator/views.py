"""Random views of the labelled photographs, with the boxes that a head should find in them."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from labels import Label, Photograph, bounds, cut, grown
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from earsweep.data.synthetic import draw_ear
from earsweep.locating.heads import (
    CLOSE_UP_SIZE,
    CONTENT_SIZE,
    DRAWING,
    EAR,
    EAR_CROP,
    EYE_CROP,
    PHOTOGRAPH,
    ZOOM,
)

WHOLE_SIZE = 336  # `locate` looks at more pixels; the tokens are much the same, and these cost half


def exact_labels(photograph: Photograph) -> list[Label]:
    return [label for label in photograph.labels if label.is_exact]


@dataclass
class Views:
    ears: Sequence[Photograph]
    eyes: Sequence[Photograph]
    random: np.random.Generator

    def _between(self, low: float, high: float) -> float:
        return float(np.exp(self.random.uniform(np.log(low), np.log(high))))

    def _chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def _photograph(self, share_of_eyes: float) -> Photograph:
        among = self.eyes if self._chance(share_of_eyes) else self.ears
        return among[self.random.integers(len(among))]

    def _box(self, photograph: Photograph) -> np.ndarray:
        """Return the box of one of its labels, or else a random one."""
        if labels := exact_labels(photograph):
            return bounds(labels[self.random.integers(len(labels))].outline)
        centre = self.random.uniform(0.3, 0.7, 2) * len(photograph.pixels)
        return np.concatenate([centre - 60, centre + 60])

    def _background(self, size: int) -> np.ndarray:
        """Return a plain colour, or a part of a photograph that is far from its ears."""
        for _ in range(20 * self._chance(0.8)):
            photograph, half = self._photograph(0), self._between(25, 120)
            centre = self.random.uniform(half, len(photograph.pixels) - half, 2)
            boxes = [grown(bounds(each.outline), 0.8) for each in photograph.labels]
            if all((centre + half < box[:2]).any() or (centre - half > box[2:]).any() for box in boxes):
                part = cut(photograph.pixels, np.concatenate([centre - half, centre + half]), size)
                if part.std() > 15:
                    return part
        return np.full((size, size, 3), self.random.integers(256, size=3) * self._chance(0.7), np.uint8)

    def _placed(
        self, photograph: Photograph, centre: np.ndarray, span: float, size: int, stretch: float
    ) -> Photograph:
        """Show `span` pixels around a centre in `size` pixels: turned, stretched and perhaps mirrored."""
        angle, mirror = self.random.normal(0, 0.17), self.random.choice([-1, 1])
        turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
        aspect = self._between(1 / stretch, stretch)
        linear = np.diag([mirror * min(aspect, 1), min(1 / aspect, 1)]) @ turn * size / span
        shift = size / 2 - linear @ centre
        shrink = min(1, size / span)
        source = cv2.resize(photograph.pixels, None, fx=shrink, fy=shrink, interpolation=cv2.INTER_AREA)
        matrix = np.c_[linear / shrink, shift + linear.sum(1) / shrink / 2 - 0.5]  # OpenCV counts centres
        pixels = cv2.warpAffine(source, matrix, (size, size), borderMode=cv2.BORDER_REPLICATE)
        frame = np.array([[0, 0], [0, 1], [1, 1], [1, 0]]) * len(photograph.pixels)
        kept = photograph.head if photograph.head is not None and self._chance(0.5) else frame
        mask = np.zeros((size, size), np.uint8)
        cv2.fillConvexPoly(mask, np.rint(kept @ linear.T + shift).astype(np.int32), (1,))
        if self._chance(0.8):
            pixels = np.where(mask[..., None], pixels, self._background(size))
        labels = [
            replace(each, outline=each.outline @ linear.T + shift, side=each.side * mirror)
            for each in photograph.labels
        ]
        return Photograph(self._spoiled(pixels), labels)

    def _spoiled(self, pixels: np.ndarray) -> np.ndarray:
        """Change the colours, and perhaps lower the resolution and compress."""
        image = Image.fromarray(np.clip(pixels * self.random.uniform(0.9, 1.1, 3), 0, 255).astype(np.uint8))
        image = ImageEnhance.Color(image).enhance(self._between(0.6, 1.5) * self._chance(0.85))
        image = ImageEnhance.Contrast(image).enhance(self._between(0.6, 1.3))
        image = ImageEnhance.Brightness(image).enhance(self._between(0.55, 1.3))
        if self._chance(0.5):
            side = round(len(pixels) * self._between(0.3, 1))
            image.resize((side, side)).save(file := io.BytesIO(), "JPEG", quality=int(self._between(40, 95)))
            image = Image.open(file).resize(image.size, Image.Resampling.BILINEAR)
        return np.asarray(image)

    def _around(self, size: int, low: float, high: float, share_of_eyes: float) -> Photograph:
        """Show a label at a random place, between `low` and `high` pixels long."""
        photograph = self._photograph(share_of_eyes)
        box = self._box(photograph)
        length = max(box[2:] - box[:2])
        span = length * size / self._between(low, high)
        centre = (box[:2] + box[2:]) / 2 + self.random.uniform(-0.42, 0.42, 2) * (span - length)
        return self._placed(photograph, centre, span, size, 1.7)

    def _nobody(self, size: int) -> Photograph:
        """Return a background in any direction and with its colours swapped, to stand in for other things."""
        pixels = np.rot90(self._background(size), self.random.integers(4))
        return Photograph(self._spoiled(pixels[..., self.random.permutation(3)]))

    def whole(self) -> Photograph:
        """Return one photograph, a mosaic of four small ones, or a view with nobody in it."""
        if self._chance(0.08):
            return self._nobody(WHOLE_SIZE)
        if self._chance(0.65):
            is_large = self._chance(0.15)
            return self._around(WHOLE_SIZE, *((110, 330) if is_large else (22, 120)), 0.25)
        half, labels = WHOLE_SIZE // 2, []
        pixels = np.empty((WHOLE_SIZE, WHOLE_SIZE, 3), np.uint8)
        for x, y in ((0, 0), (half, 0), (0, half), (half, half)):
            tile = self._around(half, 11, 45, 0.3)
            pixels[y : y + half, x : x + half] = tile.pixels
            for each in tile.labels:
                if np.ptp(outline := each.outline.clip(0, half), axis=0).all():
                    is_exact = each.is_exact and np.allclose(outline, each.outline, atol=3)
                    labels.append(replace(each, outline=outline + np.array([x, y]), is_exact=is_exact))
        return Photograph(pixels, labels)

    def close_up(self) -> Photograph:
        """Return what the second look sees after a rough find, or after a false one nearby."""
        if self._chance(0.12):
            return self._nobody(CLOSE_UP_SIZE)
        photograph = self._photograph(0.35)
        box = self._box(photograph)
        span = ZOOM * max(box[2:] - box[:2])
        if self._chance(0.22):
            offset, span = self.random.normal(0, 1.1 * span, 2), span * self._between(0.5, 1.5)
        else:
            offset, span = self.random.normal(0, 0.06 * span, 2), span * self.random.lognormal(0, 0.18)
        return self._placed(photograph, (box[:2] + box[2:]) / 2 + offset, span, CLOSE_UP_SIZE, 1.2)

    def _ear_crop(self) -> np.ndarray:
        while not exact_labels(photograph := self._photograph(0)):
            pass
        box = self._box(photograph)
        view = self._placed(photograph, (box[:2] + box[2:]) / 2, 3.2 * max(box[2:] - box[:2]), 280, 1.1)
        outlines = [each.outline for each in exact_labels(view) if each.kind == EAR]
        outline = min(outlines, key=lambda each: abs(each.mean(0) - 140).sum())
        pixels, margin = view.pixels, self._between(0.85, 2)
        if self._chance(0.08):
            mask = cv2.fillConvexPoly(np.zeros((280, 280), np.uint8), outline.astype(np.int32), (1,))
            pixels = pixels * mask[..., None]
        frame = grown(bounds(outline), margin * np.array([self._between(0.8, 1.6), 1]))
        frame += np.tile(self.random.normal(0, 0.05, 2) * (frame[2:] - frame[:2]), 2)
        small = cut(pixels, frame, round(self._between(20, 2 * CONTENT_SIZE)))
        return np.asarray(Image.fromarray(small).resize((CONTENT_SIZE,) * 2, Image.Resampling.BILINEAR))

    def _drawing(self) -> np.ndarray:
        """Return a synthetic ear, noise, or plain shapes."""
        if self._chance(0.25):
            image = draw_ear(*self.random.integers(10**6, size=2).tolist())
        else:
            side = round(self._between(1, CONTENT_SIZE))
            noise = Image.fromarray(self.random.integers(256, size=(side, side, 3), dtype=np.uint8))
            image = noise.resize((CONTENT_SIZE,) * 2, int(self.random.choice([0, 2, 3])))
            pen = ImageDraw.Draw(image)
            for _ in range(self.random.integers(6)):
                corners = np.sort(self.random.integers(CONTENT_SIZE, size=(2, 2)), 0).ravel().tolist()
                shape = pen.ellipse if self._chance(0.6) else pen.rectangle
                shape(corners, tuple(self.random.integers(256, size=3).tolist()))
        return np.asarray(image.resize((CONTENT_SIZE,) * 2))

    def content(self) -> tuple[np.ndarray, int]:
        """Return an image for the classifier, and its class."""
        label = int(self.random.choice([EAR_CROP, EYE_CROP, PHOTOGRAPH, DRAWING], p=[0.42, 0.08, 0.38, 0.12]))
        if label == EAR_CROP:
            pixels = self._ear_crop()
        elif label == EYE_CROP:
            pixels = self._around(CONTENT_SIZE, 50, 130, 1).pixels
        elif label == DRAWING:
            pixels = self._spoiled(self._drawing())
        elif self._chance(0.3):
            photograph = self._photograph(0.2)
            pixels = self._spoiled(
                cv2.resize(photograph.pixels, (CONTENT_SIZE,) * 2, interpolation=cv2.INTER_AREA)
            )
        elif self._chance(0.25):  # a face that fills the frame
            pixels = self._around(CONTENT_SIZE, 15, 34, 1).pixels
        else:
            pixels = self._around(CONTENT_SIZE, 6, 28, 0.15).pixels
        if self._chance(0.1):
            pixels = np.asarray(ImageOps.equalize(Image.fromarray(pixels).convert("L")).convert("RGB"))
        return pixels, label
