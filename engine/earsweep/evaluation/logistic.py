"""Many small logistic regressions at once, with the two classes weighted equally."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

RIDGE = 1e-5  # on the weights of standardised scores; it makes separable and identical columns converge
MAX_STEPS = 100
_CONVERGED = 1e-9  # the fall in loss that a Newton step still promises


def fit_logistic(
    scores: Tensor,  # [B, K, T] fp32, standardised; the genuine trials come first
    genuine: int,
    start: Tensor | None = None,  # [B, K + 1] float64
) -> Tensor:  # [B, K + 1] float64: the weights, then the offset
    """Fit B regressions by Newton's method, halving any step that raised the loss."""
    count, size, trials = scores.shape
    signs = torch.where(torch.arange(trials, device=scores.device) < genuine, 1.0, -1.0)
    shares = torch.where(signs > 0, 0.5 / genuine, 0.5 / (trials - genuine))
    signed = torch.cat([scores, scores.new_ones(count, 1, trials)], 1).mul_(signs)
    ridge = torch.tensor([RIDGE] * size + [0], dtype=torch.float64, device=scores.device)
    damping = torch.diag(ridge + 1e-10)

    weights = ridge.new_zeros(count, size + 1) if start is None else start.clone()
    best = torch.zeros_like(weights)
    min_loss = ridge.new_full((count,), float(np.log(2)))  # the loss of zero weights
    for _ in range(MAX_STEPS):
        against = (-weights.float()[:, None] @ signed)[:, 0]  # [B, T]: minus each trial's margin
        loss = (softplus(against) * shares).sum(1) + (ridge * weights**2).sum(1) / 2
        wrong = against.sigmoid_()
        pull = wrong * shares
        gradient = ridge * weights - (signed * pull[:, None]).sum(2)
        hessian = ((signed * (pull * (1 - wrong))[:, None]) @ signed.mT).double() + damping
        step = torch.linalg.solve(hessian, gradient)
        better = loss <= min_loss + 1e-6  # fp32 sums are that noisy
        best = torch.where(better[:, None], weights, best)
        min_loss = torch.where(better, loss, min_loss)
        if (better & ((gradient * step).sum(1).abs() < _CONVERGED)).all():
            break
        weights = torch.where(better[:, None], weights - step, (weights + best) / 2)
    return best


def calibrated(scores: np.ndarray, genuine: int) -> np.ndarray:
    """Calibrate scores, the genuine first, into log likelihood ratios by a fit on those same scores."""
    standard = ((scores - scores.mean()) / (scores.std() or 1)).astype(np.float32)
    weight, offset = fit_logistic(torch.from_numpy(standard)[None, None], genuine)[0].tolist()
    return weight * standard + offset
