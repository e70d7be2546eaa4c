"""Scale each slice of a layer to unit length and write the slices side by side."""

from collections.abc import Callable

import torch
from torch import Tensor

from earsweep_kernels.noise import normal_noise


def check_pack(slices: Tensor, out: Tensor, lengths: Tensor | None = None) -> None:
    """Raise unless `out` and `lengths` can take `slices`."""
    if slices.ndim != 3 or out.shape != (slices.shape[0], slices.shape[1] * slices.shape[2]):
        raise ValueError(f"expected [B, S, L] and [B, S * L], got {slices.shape} and {out.shape}")
    if out.shape[1] > 1 and out.stride(1) != 1:
        raise ValueError(f"expected dense rows in `out`, got the strides {out.stride()}")
    if lengths is not None and not (lengths.shape == slices.shape[:2] and lengths.is_contiguous()):
        raise ValueError(f"expected dense lengths of [B, S], got {lengths.shape}")


def unit_slices(slices: Tensor, lengths: Tensor | None = None) -> Tensor:
    """Scale each slice of [B, S, L] to unit length in fp32. Zero slices stay zero; NaN and inf give NaN."""
    # Dividing by the peak first keeps the squares inside fp32's range, so no epsilon is needed.
    peak = slices.abs().amax(2, keepdim=True).float()
    scaled = slices / peak.masked_fill_(peak == 0, 1)
    scaled_lengths = scaled.square().sum(2, keepdim=True).sqrt_()
    if lengths is not None:
        lengths.copy_((scaled_lengths * peak)[..., 0])
    # A live slice now holds a 1 or a -1, so the clamp touches dead slices only.
    return scaled.div_(scaled_lengths.clamp_(min=1))


def pack_torch(
    slices: Tensor,  # [B, S, L], any strides
    out: Tensor,  # [B, S * L]
    lengths: Tensor | None = None,  # [B, S] fp32
) -> None:
    """out[b, s * L + l] = slices[b, s, l] / |slices[b, s]|, and lengths[b, s] = |slices[b, s]|."""
    check_pack(slices, out, lengths)
    out.unflatten(1, slices.shape[1:]).copy_(unit_slices(slices, lengths))


def pack_error(pack: Callable[..., None], device: torch.device) -> float:
    """Return the largest difference from the twin on short, long, interleaved, tiny and zero slices."""
    dtype = torch.float16 if device.type == "cuda" else torch.float32
    gaps = []
    for count, length in ((2700, 49), (7, 20_000)):
        slices = normal_noise(device, 2, count, length)
        slices[:, 0] = 0
        slices[:, 1] *= 1e-30
        slices[:, 2] *= 1e-40  # subnormal, as a trained ResNet's smallest filters give
        for arranged in (slices, slices.mT.contiguous().mT):
            ours, twin = torch.empty(2, 2, count * length, dtype=dtype, device=device)
            lengths = torch.empty(2, 2, count, device=device)
            pack(arranged, ours, lengths[0])
            pack_torch(arranged, twin, lengths[1])
            gaps.append((ours - twin).abs().max())
            gaps.append(((lengths[0] - lengths[1]) / (lengths[1] + 1e-37)).abs().max())
    return torch.stack(gaps).max().nan_to_num(1).item()
