"""The convex hull and the fan of an ear map. A map is a bool array; points are (x, y) of pixel centres."""

from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image

from earsweep_kernels.fan import ANCHORS, CANVAS

SAMPLES = 200
MIN_HULL_THICKNESS = 0.025  # of the frame: a hull below this has no inside to warp


def stretch(scores: np.ndarray, width: int, height: int) -> np.ndarray:
    """Resize bilinearly, averaging where that shrinks. Returns fp32."""
    image = Image.fromarray(scores.astype(np.float32))
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))


def largest_part(region: np.ndarray) -> np.ndarray:
    """Keep only the largest connected component of a map."""
    count, labels, stats, _ = cv2.connectedComponentsWithStats(region.astype(np.uint8))
    return labels == 1 + stats[1:, cv2.CC_STAT_AREA].argmax() if count > 1 else region


def hull(region: np.ndarray) -> np.ndarray:
    """Return the convex hull's [K, 2] vertices, clockwise on screen. An empty map has none."""
    contours, _ = cv2.findContours(region.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return np.zeros((0, 2), np.int32)
    return cv2.convexHull(np.concatenate(contours), clockwise=False)[:, 0]  # OpenCV's y axis points up


def filled_hull(points: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Draw the filled convex hull of [K, 2] points as a bool array of `shape`."""
    canvas = np.zeros(shape, np.uint8)
    if len(points):
        sixteenths = np.rint(np.clip(points, -10_000, 10_000) * 16).astype(np.int32)
        cv2.fillConvexPoly(canvas, cv2.convexHull(sixteenths), (1,), shift=4)
    return canvas > 0


def hull_iou(a: np.ndarray, b: np.ndarray) -> float:
    """Return the IoU of two maps' convex hulls, which are all that the fan warp uses of a map."""
    a, b = (filled_hull(hull(largest_part(region)), region.shape) for region in (a, b))
    return float((a & b).sum() / max(1, (a | b).sum()))


def thickness(region: np.ndarray) -> float:
    """The short side of the tightest rectangle around a map, as a share of the frame."""
    height, width = region.shape
    vertices = (hull(region) * (height / width, 1)).astype(np.float32)  # as if the frame were square
    return min(cv2.minAreaRect(vertices)[1]) / height if len(vertices) else 0.0


def ellipse(width: int = CANVAS, height: int = CANVAS) -> np.ndarray:
    """The ellipse inscribed in the frame: where an ear crop's ear most likely is."""
    y, x = ((np.arange(side) + 0.5) / side * 2 - 1 for side in (height, width))
    return y[:, None] ** 2 + x**2 <= 1


def fan(region: np.ndarray) -> np.ndarray:
    """Return a map's fan as [17, 2] fp32: the centre P0, then the anchors P1 to P16, clockwise on screen."""
    return fans([hull(region)])[0]


def fans(hulls: Sequence[np.ndarray]) -> np.ndarray:
    """Return the [B, 17, 2] fans of a batch of hulls. One by one, small NumPy calls would hold the GIL."""
    counts = np.array([len(vertices) for vertices in hulls])[:, None]
    vertices = np.concatenate(hulls).astype(np.float64)
    first = np.cumsum(counts)[:, None] - counts
    batch = np.arange(len(hulls))[:, None]
    steps = np.arange(counts.max() + 1)
    top = np.lexsort(vertices[first + steps % counts].transpose(2, 0, 1))[:, :1]  # least y, then least x
    ring = vertices[first + (top + np.minimum(steps, counts)) % counts]  # closed; then its end repeats
    edges = np.diff(ring, axis=1)
    lengths = np.hypot(edges[..., 0], edges[..., 1])
    along = np.c_[np.zeros(len(hulls)), lengths.cumsum(1)]
    wanted = np.arange(ANCHORS) * SAMPLES // ANCHORS / SAMPLES * along[:, -1:]
    edge = batch, (along[:, None, 1:-1] <= wanted[..., None]).sum(2)
    slopes = edges[edge] / lengths[edge].clip(min=1)[..., None]  # vertices are whole pixels
    anchors = slopes * (wanted - along[edge])[..., None] + ring[edge]

    # Rounded, so that in a symmetric hull a tie goes to the earlier pair and not to the last bit.
    distances = np.linalg.norm(anchors[:, :, None] - anchors[:, None], axis=3).round(9)
    ends = np.stack(np.divmod(distances.reshape(len(hulls), -1).argmax(1), ANCHORS), 1)
    upper = ends[batch, np.lexsort(anchors[batch, ends].round(9).transpose(2, 0, 1))[:, :1]]
    turned = anchors[batch, (upper + np.arange(ANCHORS)) % ANCHORS]
    return np.concatenate([anchors.mean(1, keepdims=True), turned], 1).astype(np.float32)
