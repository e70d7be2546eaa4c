"""The Triton form of `fan.fan_kornia`."""

import triton
import triton.language as tl
from torch import Tensor

from earsweep_kernels.fan import CANVAS, GRID, PATCH, check_fan

PIXELS = 256  # per program; divides the canvas, so no store needs a mask
WARPS = 4


@triton.jit
def _source(
    fan: tl.tensor, patch: tl.tensor, u: tl.tensor, v: tl.tensor, side: tl.tensor, ANCHORS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the two source pixels along one axis, and the weight of the second."""
    centre = tl.load(fan)
    diagonal = tl.load(fan + 2 * (1 + (patch + 1) % ANCHORS))
    corner = tl.load(fan + 2 * (1 + tl.where(u >= v, patch, patch + 2) % ANCHORS))
    at = centre + tl.minimum(u, v) * (diagonal - centre) + tl.abs(u - v) * (corner - centre)
    at = tl.minimum(tl.maximum(at, 0.0), side - 1.0)
    low = at.to(tl.int32)
    return low, tl.minimum(low + 1, side - 1), at - low


# The integers have no annotation: Triton would read `int` as i32, and stop specialising a value of 1.
@triton.jit
def _fan_kernel(  # type: ignore[no-untyped-def]
    images: tl.tensor,
    fans: tl.tensor,
    canvases: tl.tensor,
    height,
    width,
    GRID: tl.constexpr,
    PATCH: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    image = tl.program_id(0).to(tl.int64)
    pixel = tl.program_id(1) * PIXELS + tl.arange(0, PIXELS)
    x, y = pixel % (GRID * PATCH), pixel // (GRID * PATCH)
    patch = y // PATCH * GRID + x // PATCH
    u, v = (x % PATCH) / (PATCH - 1.0), (y % PATCH) / (PATCH - 1.0)

    fans += image * (GRID * GRID + 1) * 2
    left, right, across = _source(fans, patch, u, v, width, GRID * GRID)
    top, bottom, down = _source(fans + 1, patch, u, v, height, GRID * GRID)

    images += image * height * width * 3
    canvases += (image * (GRID * PATCH * GRID * PATCH) + pixel) * 3
    for channel in tl.static_range(3):
        upper = tl.load(images + (top * width + left) * 3 + channel).to(tl.float32)
        upper += across * (tl.load(images + (top * width + right) * 3 + channel).to(tl.float32) - upper)
        lower = tl.load(images + (bottom * width + left) * 3 + channel).to(tl.float32)
        lower += across * (tl.load(images + (bottom * width + right) * 3 + channel).to(tl.float32) - lower)
        tl.store(canvases + channel, (upper + down * (lower - upper) + 0.5).to(tl.int32).to(tl.uint8))


def fan_triton(
    images: Tensor,  # [B, H, W, 3] uint8
    fans: Tensor,  # [B, 17, 2] fp32
) -> Tensor:  # [B, CANVAS, CANVAS, 3] uint8
    """As `fan_kornia`, for the whole batch in one launch."""
    check_fan(images, fans)
    canvases = images.new_empty(len(images), CANVAS, CANVAS, 3)
    _fan_kernel[(len(images), CANVAS * CANVAS // PIXELS)](
        images.contiguous(),
        fans.contiguous(),
        canvases,
        *images.shape[1:3],
        GRID=GRID,
        PATCH=PATCH,
        PIXELS=PIXELS,
        num_warps=WARPS,
    )
    return canvases
