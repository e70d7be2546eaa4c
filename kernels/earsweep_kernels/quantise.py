"""Centre templates and round them to codes, and turn the codes' products back into scores.

With a = m + d and b = m + e, a.b = d.e + (d.m + m.m / 2) + (e.m + m.m / 2). Only d and e are rounded. Each
row has two factors: the scale of its codes, and its offset, which is the term in brackets.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from earsweep_kernels.noise import normal_noise

PEAK = 127  # the largest code
_ROWS = 256  # that the twin holds in fp32 at once

Quantise = Callable[[Tensor, Tensor, Tensor, Tensor], None]
Rescale = Callable[[Tensor, Tensor, Tensor, Tensor, bool], None]


def check_quantise(templates: Tensor, mean: Tensor, codes: Tensor, factors: Tensor) -> None:
    """Raise unless `codes` and `factors` can take `templates`."""
    count, length = templates.shape
    if (
        mean.shape != (length,)
        or len(codes) != count
        or codes.shape[1] < length
        or factors.shape != (count, 2)
    ):
        shapes = [tuple(tensor.shape) for tensor in (templates, mean, codes, factors)]
        raise ValueError(f"expected [N, K], [K], [N, K or more] and [N, 2], got {shapes}")
    if not all(tensor.is_contiguous() for tensor in (templates[0], mean, codes, factors)):
        raise ValueError("expected dense rows in `templates`, and the other tensors dense")


def quantise_torch(
    templates: Tensor,  # [N, K]
    mean: Tensor,  # [K] fp32
    codes: Tensor,  # [N, K or more], int8 or fp16; the spare columns get zeros
    factors: Tensor,  # [N, 2] fp32
) -> None:
    """Write codes and factors such that templates - mean = scale * codes, but for rounding."""
    check_quantise(templates, mean, codes, factors)
    codes[:, len(mean) :].zero_()
    for rows, out, own in zip(*(each.split(_ROWS) for each in (templates, codes, factors)), strict=True):
        centred = rows - mean
        peak = centred.abs().amax(1).double()
        own[:, 0] = peak / PEAK
        own[:, 1] = (centred + mean / 2).mul_(mean).sum(1)
        doubled = centred.mul_((2 * PEAK / peak.masked_fill_(peak == 0, 1)).float()[:, None])
        if codes.dtype == torch.int8:
            # Rounding in integers leaves no multiply and add for a compiler to fuse, so all forms agree.
            halves = doubled.int()
            out[:, : len(mean)] = (halves + (halves >= 0)) >> 1
        else:
            out[:, : len(mean)] = doubled / 2


def check_rescale(sums: Tensor, rows: Tensor, columns: Tensor, out: Tensor) -> None:
    """Raise unless `out` can take the scores of `sums`."""
    if not (sums.shape == out.shape == (len(rows), len(columns)) and rows.shape[1] == columns.shape[1] == 2):
        shapes = [tuple(tensor.shape) for tensor in (sums, rows, columns, out)]
        raise ValueError(f"expected [M, N], [M, 2], [N, 2] and [M, N], got {shapes}")
    if not all(tensor.is_contiguous() for tensor in (sums[0], rows, columns, out[0])):
        raise ValueError("expected dense factors, and dense rows in `sums` and `out`")


def rescale_torch(
    sums: Tensor,  # [M, N], int32 or fp32: the products of codes
    rows: Tensor,  # [M, 2] factors
    columns: Tensor,  # [N, 2] factors
    out: Tensor,  # [M, N] fp32
    add: bool = False,
) -> None:
    """Write the templates' inner products to `out`, or add them. A pair gives one score in either order."""
    check_rescale(sums, rows, columns, out)
    if not add:
        out.zero_()
    for part, own, scores in zip(*(each.split(_ROWS) for each in (sums, rows, out)), strict=True):
        scores += (own[:, :1] * columns[:, 0]).mul_(part).add_(own[:, 1:] + columns[:, 1])


def quantise_error(quantise: Quantise, device: torch.device) -> float:
    """Return the largest difference from the twin, in which one wrong code counts as at least 0.001."""
    templates = normal_noise(device, 3, 5008).add_(1).div_(100).half()[:, :5000]
    mean = templates[0].float()  # so the first row is all zero
    gaps = []
    for dtype in (torch.int8, torch.float16):
        codes = torch.ones(2, 3, 5008, dtype=dtype, device=device)
        factors = torch.ones(2, 3, 2, device=device)
        quantise(templates, mean, codes[0], factors[0])
        quantise_torch(templates, mean, codes[1], factors[1])
        gaps.append((codes[0] != codes[1]).sum() / 1000)
        gaps.append(((factors[0] - factors[1]) / (factors[1].abs() + 1e-30)).abs().max())
    return torch.stack(gaps).max().nan_to_num(1).item()


def rescale_error(rescale: Rescale, device: torch.device) -> float:
    """Return the largest difference from the twin, in a window of a tile that is written and added to."""
    noise = normal_noise(device, 19, 304)
    rows, columns = normal_noise(device, 320, 2).mul_(0.1).split([19, 301])
    gaps = []
    for sums in (noise.mul(100).int(), noise.mul(100)):
        scores = torch.ones(2, *noise.shape, device=device)
        for add in (False, True):
            rescale(sums[:, :301], rows, columns, scores[0, :, :301], add)
            rescale_torch(sums[:, :301], rows, columns, scores[1, :, :301], add)
        gaps.append((scores[0] - scores[1]).abs().max())
    return torch.stack(gaps).max().nan_to_num(1).item()
