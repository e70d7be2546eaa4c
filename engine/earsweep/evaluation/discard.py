"""The error-versus-discard curve of ISO/IEC 29794-1, which shows what a quality measure is worth."""

import numpy as np

SHARES = np.arange(0, 11) / 20  # of the images that are dropped


def error_versus_discard(
    quality: np.ndarray, pairs: np.ndarray, rejected: np.ndarray
) -> list[dict[str, float]]:
    """Return the FNMR of the genuine pairs that remain as the images of lowest quality are dropped.

    Args:
        quality: [N] of each image.
        pairs: [G, 2] images of each genuine pair.
        rejected: [G] whether it is below the fixed threshold.
    """
    worst = quality[pairs].min(1)
    points = []
    for limit in np.unique(np.sort(quality)[(SHARES * len(quality) + 1e-9).astype(int)]):
        if (kept := worst >= limit).any():
            discarded, fnmr = float((quality < limit).mean()), float(rejected[kept].mean())
            points.append({"discarded": discarded, "min_quality": float(limit), "fnmr": fnmr})
    return points
