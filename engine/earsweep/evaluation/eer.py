"""The EER: `eer_rank` finds the two ROC points around it, and `eer_of_curve` interpolates between them.

torch is imported late, so that score files are evaluated without it.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from math import isqrt
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.data.failed_scores import failed_lowest, is_reversed
from earsweep.data.scores import flat_scores

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from torch import Tensor

SAMPLE = 2**17  # impostor scores that locate the EER point roughly
MARGIN = 0.005  # of FMR + FNMR, to either side; over three times a sample's standard error
IN_CACHE = 2**16  # scores that are handled at once
_FEW_RANKS = 16  # one round over so many is cheaper than two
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


def eer_rank(genuine: Any, up_to: Callable[[Any], Any], impostors: int, one_round: bool = False) -> Any:
    """Find the rank of the first genuine score just above which the FNMR has reached the FMR, as [..., 1].

    Args:
        genuine: [..., G] ascending scores, as a NumPy array or a tensor. The host waits for no tensor.
        up_to: Counts the impostor scores under or equal to the genuine scores of some ranks.
        one_round: Try all ranks at once. Otherwise a coarse and a fine round each try sqrt(G) of them.
    """
    total, is_numpy = genuine.shape[-1], isinstance(genuine, np.ndarray)
    arange = np.arange if is_numpy else partial(import_module("torch").arange, device=genuine.device)

    def too_low(ranks: Any) -> Any:
        # (rank + 1) / total < 1 - rejected / impostors, multiplied out in float64, as int64 could overflow.
        rank, rejected = (each.astype(float) if is_numpy else each.double() for each in (ranks, up_to(ranks)))
        return (rank * impostors + rejected * total < float((total - 1) * impostors)).sum(-1)[..., None]

    if one_round or total <= _FEW_RANKS:
        return too_low(arange(total))
    step = isqrt(total) + 1
    offsets = arange(step)
    start = step * too_low((step * offsets + step - 1).clip(max=total - 1))
    return start + too_low((start + offsets).clip(max=total - 1))


def _eer_at(rejected: np.ndarray, total: int, impostors: int) -> np.ndarray:
    """Compute the EER from [..., 4] counts: the genuine, then impostor scores below and up to its score."""
    return eer_of_curve((impostors - rejected[..., 2:]) / impostors, rejected[..., :2] / total)


def sorted_eer(genuine: Tensor, impostor: Tensor) -> np.ndarray:  # [B, G] and [B, I], ascending -> [B]
    """Compute each row's exact EER, with one host wait."""
    import torch

    def up_to(ranks: Tensor) -> Tensor:
        return torch.searchsorted(impostor, genuine.gather(1, ranks.expand(len(genuine), -1)), side="right")

    score = genuine.gather(1, eer_rank(genuine, up_to, impostor.shape[1]))
    rejected = [torch.searchsorted(each, score, side=side) for each in (genuine, impostor) for side in SIDES]
    return _eer_at(torch.cat(rejected, 1).cpu().numpy(), genuine.shape[1], impostor.shape[1])


def _range_search(impostor: np.ndarray, low: float, high: float) -> Callable[..., Any]:
    """Return the scores' `searchsorted`, which is right from `low` to `high`. Only that range is sorted."""
    from earsweep_kernels.threads import in_threads

    def scan(part: np.ndarray) -> tuple[int, np.ndarray]:
        under, inside = 0, []
        for start in range(0, len(part), IN_CACHE):
            scores = part[start : start + IN_CACHE]
            below = scores < low
            under += int(np.count_nonzero(below))
            inside.append(scores[~(below | (scores > high))])  # a NaN stays
        return under, np.concatenate(inside)

    counts, parts = zip(*in_threads(scan, np.array_split(impostor, -(-len(impostor) // 2**22))), strict=True)
    inside = np.sort(np.concatenate(parts))
    if np.isnan(inside[-1:]).any():
        raise FloatingPointError("a score is NaN")
    return lambda values, side: sum(counts) + inside.searchsorted(values, side)


def exact_eer(genuine: np.ndarray, impostor: np.ndarray) -> float:
    """Compute the exact EER without sorting all impostor scores. A NaN raises `FloatingPointError`.

    A sample locates the EER point roughly. One pass then counts the impostor scores below that range, and
    only the few inside it are sorted.
    """
    ordered, last = np.sort(genuine), len(genuine) - 1
    if np.isnan(ordered[last]):
        raise FloatingPointError("a score is NaN")

    def rank_by(search: Callable[..., np.ndarray], impostors: int, margin: Any = 0) -> np.ndarray:
        return eer_rank(ordered, lambda at: search(ordered[at], "right") + margin * impostors, impostors)

    sample = np.sort(impostor[:: -(-len(impostor) // SAMPLE)])
    likely = rank_by(sample.searchsorted, len(sample), np.array([[MARGIN], [-MARGIN]])).ravel() - [1, 0]
    for low, high in (likely.clip(0, last), (0, last)):  # the second, if the sample misled
        search = _range_search(impostor, ordered[low], ordered[high])
        rank = rank_by(search, len(impostor)).item()
        if rank <= high and (low < rank or low == 0):
            break
    rejected = [count(ordered[rank], side) for count in (ordered.searchsorted, search) for side in SIDES]
    return float(_eer_at(np.array(rejected), len(ordered), len(impostor)))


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
    finite = np.concatenate([*classes.values()], dtype=float).clip(-1e300, 1e300)
    return exact_eer(*np.split(failed_lowest(finite), [len(classes["genuine"])]))
