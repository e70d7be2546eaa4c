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


def long_axis(region: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return the upward direction of a map's principal axis. `size` is the image's own width and height.

    The axis is found in the image's proportions, since a stretched ear may be almost round.
    """
    scale = np.divide(size, region.shape[::-1])
    moments = cv2.moments(region.astype(np.uint8))
    spread = np.array([[moments["mu20"], moments["mu11"]], [moments["mu11"], moments["mu02"]]])
    direction = np.linalg.eigh(spread * np.outer(scale, scale))[1][:, 1] / scale
    return direction if direction[1] < 0 else -direction


def fans(hulls: Sequence[np.ndarray], directions: np.ndarray | None = None) -> np.ndarray:
    """Return the [B, 17, 2] fans of a batch of hulls. One by one, small NumPy calls would hold the GIL.

    With [B, 2] `directions`, P1 is the point of the hull that lies that way from its centre.
    """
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

    def points(numbers: np.ndarray) -> np.ndarray:  # [K] or [B, K] of the evenly spaced samples -> [B, K, 2]
        wanted = numbers / SAMPLES * along[:, -1:]
        edge = batch, (along[:, None, 1:-1] <= wanted[..., None]).sum(2)
        slopes = edges[edge] / lengths[edge].clip(min=1)[..., None]  # vertices are whole pixels
        return slopes * (wanted - along[edge])[..., None] + ring[edge]

    chosen = np.arange(ANCHORS) * SAMPLES // ANCHORS
    if directions is None:
        anchors = points(chosen)
        turned = anchors[batch, (_upper_end(anchors) + np.arange(ANCHORS)) % ANCHORS]
    else:
        rays = (rim := points(np.arange(SAMPLES))) - rim.mean(1, keepdims=True)
        cosines = (rays * directions[:, None]).sum(2) / np.linalg.norm(rays, axis=2).clip(min=1e-9)
        turned = anchors = points((cosines.argmax(1)[:, None] + chosen) % SAMPLES)
    return np.concatenate([anchors.mean(1, keepdims=True), turned], 1).astype(np.float32)


def _upper_end(anchors: np.ndarray) -> np.ndarray:
    """Of the two of [B, 16, 2] anchors that lie farthest apart, return the upper one's [B, 1] number."""
    batch = np.arange(len(anchors))[:, None]
    # Rounded, so that in a symmetric hull a tie goes to the earlier pair and not to the last bit.
    distances = np.linalg.norm(anchors[:, :, None] - anchors[:, None], axis=3).round(9)
    ends = np.stack(np.divmod(distances.reshape(len(anchors), -1).argmax(1), ANCHORS), 1)
    return ends[batch, np.lexsort(anchors[batch, ends].round(9).transpose(2, 0, 1))[:, :1]]
