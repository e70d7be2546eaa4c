"""Holds the Triton pack kernel to its twin. Run as a script, it does so in Triton's interpreter."""

import torch

from earsweep_kernels.pack import pack_torch

# count, length: single values, ragged blocks, the longest one-read slice, and slices that take the loop
SHAPES = [(1, 1), (300, 1), (5, 49), (33, 577), (2, 16384), (9, 2049), (2, 16385)]
TOLERANCE = {torch.float32: 1e-6, torch.float16: 1e-3}


def check_against_twin(device):
    from earsweep_kernels.pack_triton import pack_triton

    torch.manual_seed(0)
    checked = 0
    for count, length in SHAPES:
        values = torch.randn(4, count, length, device=device)
        values[1, 0] = 0
        values[2, 0] *= 1e-30
        values[2, -1] *= 1e25
        values[3, 0, -1] = torch.nan
        for slices in (values, values.mT.contiguous().mT, values[:2].half()):
            for dtype, tolerance in TOLERANCE.items():
                # The margins show a store out of bounds, which the interpreter would let pass.
                ours, twin = torch.full((2, len(slices) + 2, count * length + 6), 7.0, device=device).to(
                    dtype
                )
                lengths = torch.full((2, len(slices) + 2, count), 7.0, device=device)
                wanted = lengths[:, 1:-1] if dtype == torch.float16 else (None, None)
                pack_triton(slices, ours[1:-1, 3:-3], wanted[0])
                pack_torch(slices, twin[1:-1, 3:-3], wanted[1])
                torch.testing.assert_close(*lengths.nan_to_num(torch.inf, torch.inf), rtol=1e-5, atol=0)
                torch.testing.assert_close(ours, twin, rtol=tolerance, atol=1e-7, equal_nan=True)
                checked += 1
    return checked


if __name__ == "__main__":
    print(check_against_twin("cpu"), "cases agree")
