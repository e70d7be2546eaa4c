"""The EER. `eer_of_curve` defines it, and everything that reports an EER calls that function.

The other functions only find the two ROC points around it, each in the fastest way for its input. They
import torch late, so that score files are evaluated without it.
"""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Literal

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.data.failed_scores import failed_lowest, is_reversed
from earsweep.data.scores import flat_scores

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from torch import Tensor

SAMPLE = 2**17  # impostor scores that locate the EER point roughly
MARGIN = 0.005  # of FMR + FNMR, to either side; over three times a sample's standard error
_IN_CACHE = 2**16
SIDES: tuple[Literal["left", "right"], ...] = ("left", "right")  # a threshold at a score, and just above it


def eer_of_curve(fmr: np.ndarray, fnmr: np.ndarray) -> np.ndarray:  # [..., points] both -> [...]
    """Interpolate linearly where a ROC crosses FMR = FNMR. Its points come in order of threshold.

    If the FNMR is at or above the FMR at the first point already, that point's FNMR is the EER.
    """
    gaps = fmr - fnmr
    after = (gaps > 0).sum(-1, keepdims=True).clip(max=gaps.shape[-1] - 1)
    around = np.concatenate([(after - 1).clip(min=0), after], -1)
    first, second = np.moveaxis(np.take_along_axis(gaps, around, -1), -1, 0)
    low, high = np.moveaxis(np.take_along_axis(fnmr, around, -1), -1, 0)
    return low + first / np.where(first > second, first - second, np.inf) * (high - low)


def sorted_eer(genuine: Tensor, impostor: Tensor) -> np.ndarray:  # [B, G] and [B, I], ascending -> [B]
    """Compute each row's exact EER, by bisection for the genuine score at the EER point."""
    import torch

    total, impostors = genuine.shape[1], impostor.shape[1]
    low = torch.zeros(len(genuine), 1, dtype=torch.int64, device=genuine.device)
    high = low + total - 1
    for _ in range(total.bit_length()):
        middle = (low + high) // 2
        accepted = impostors - torch.searchsorted(impostor, genuine.gather(1, middle), side="right")
        crossed = (middle + 1) * impostors >= accepted * total
        low, high = torch.where(crossed, low, middle + 1), torch.where(crossed, middle, high)
    score = genuine.gather(1, high)
    rejected = [torch.searchsorted(each, score, side=side) for each in (genuine, impostor) for side in SIDES]
    counts = torch.cat(rejected, 1).cpu().numpy()
    return eer_of_curve((impostors - counts[:, 2:]) / impostors, counts[:, :2] / total)


def _split(impostor: np.ndarray, low: float, high: float) -> tuple[int, np.ndarray]:
    """Count the scores under `low`, and return those from `low` to `high` in ascending order."""
    from earsweep_kernels.threads import in_threads

    def scan(part: np.ndarray) -> tuple[int, np.ndarray]:
        under, inside = 0, []
        for start in range(0, len(part), _IN_CACHE):
            scores = part[start : start + _IN_CACHE]
            below = scores < low
            under += int(np.count_nonzero(below))
            inside.append(scores[~(below | (scores > high))])  # a NaN stays
        return under, np.concatenate(inside)

    counts, parts = zip(*in_threads(scan, np.array_split(impostor, -(-len(impostor) // 2**22))), strict=True)
    return sum(counts), np.sort(np.concatenate(parts))


def exact_eer(genuine: np.ndarray, impostor: np.ndarray) -> float:
    """Compute the exact EER without sorting all impostor scores. A NaN raises `FloatingPointError`.

    A sample locates the EER point roughly. One pass then counts the impostor scores below that range, and
    only the few inside it are sorted.
    """
    ordered = np.sort(genuine)
    sample = np.sort(impostor[:: -(-len(impostor) // SAMPLE)])
    total, impostors = len(ordered), len(impostor)
    guess = np.arange(1, total + 1) / total + np.searchsorted(sample, ordered, "right") / len(sample) - 1
    first, last = np.searchsorted(guess, [-MARGIN, MARGIN]).clip(1, total) - [1, 0]
    for start, stop in ((first, min(last + 1, total)), (0, total)):  # the second, if the sample misled
        under, inside = _split(impostor, ordered[start], ordered[stop - 1])
        if np.isnan(ordered[-1]) or np.isnan(inside[-1:]).any():
            raise FloatingPointError("a score is NaN")
        accepted = impostors - under - np.searchsorted(inside, ordered[start:stop], "right")
        crossed = np.arange(start + 1, stop + 1) * impostors >= accepted * total
        if crossed[-1] and (start == 0 or not crossed[0]):
            break
    score = ordered[start + crossed.argmax()]
    fnmr = np.array([np.searchsorted(ordered, score, side) for side in SIDES]) / total
    rejected = under + np.array([np.searchsorted(inside, score, side) for side in SIDES])
    return float(eer_of_curve((impostors - rejected) / impostors, fnmr))


def checked_eer(genuine: ArrayLike, impostor: ArrayLike) -> float:
    """Validate a user's scores, which may have any shape, and compute their exact EER. NaN is a non-match."""
    classes = {"genuine": flat_scores("genuine", genuine), "impostor": flat_scores("impostor", impostor)}
    if is_reversed(*classes.values()):
        raise EarsweepError(
            "The genuine scores lie clearly below the impostor scores, and higher must mean more alike. "
            "Negate them if they are distances, or check that the two are not swapped."
        )
    with suppress(FloatingPointError):  # looking for NaN first would take another pass
        return exact_eer(*classes.values())
    for name, scores in classes.items():
        if np.isnan(scores).all():
            raise EarsweepError(f"{name}: every score is NaN. An EER needs both classes.")
    joined = failed_lowest(
        np.concatenate([*classes.values()], dtype=float).clip(-1e300, 1e300)
    )  # and no infinity
    return exact_eer(*np.split(joined, [len(classes["genuine"])]))
