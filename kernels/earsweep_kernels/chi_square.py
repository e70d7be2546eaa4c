"""Chi-square scores of two blocks of histograms, with the signature of a product."""

import torch
from torch import Tensor

from earsweep_kernels.product import Product, check_product

TINY = 1e-30  # in each denominator, so that 0 / 0 is 0; no sum of two votes is small enough to notice it
_TERMS_AT_ONCE = 2**22


def chi_square_terms(p: Tensor, q: Tensor) -> Tensor:
    """Return each bin's contribution to the score: -(p - q)^2 / (p + q)."""
    return (p - q).square_().div_((p + q).add_(TINY)).neg_()


def chi_square_torch(
    a: Tensor,  # [M, K] fp32, not negative
    b: Tensor,  # [N, K]
    out: Tensor,  # [M, N] fp32
    add: bool = False,
) -> None:
    """out = -sum((a - b)^2 / (a + b)), or with `add`, out plus that."""
    check_product(a, b, out)
    if not add:
        out.zero_()
    step = max(1, _TERMS_AT_ONCE // max(1, out.numel()))
    for p, q in zip(a[:, None].split(step, 2), b[None].split(step, 2), strict=True):
        out += chi_square_terms(p, q).sum(2)


def chi_square_error(chi_square: Product, device: torch.device) -> float:
    """Return the largest difference from the twin, relative to the score."""
    histograms = torch.randn(150, 300, generator=torch.Generator().manual_seed(0)).relu().to(device)
    ours, twin = torch.ones(2, 70, 80, device=device)
    chi_square(histograms[:70], histograms[70:], ours, True)
    chi_square_torch(histograms[:70], histograms[70:], twin, True)
    return (ours / twin - 1).abs().max().item()
