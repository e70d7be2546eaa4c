"""The Triton form of `pack.pack_torch`."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from earsweep_kernels.pack import check_pack

MAX_VALUES = 16384  # values that one program keeps in registers
MIN_VALUES = 2048
SECTOR = 32  # bytes in one memory transaction


@triton.jit
def _root_scale(squares: tl.tensor) -> tl.tensor:
    # 1 / |x| can overflow fp32, but its root cannot: the caller multiplies by the root twice.
    return (1.0 / tl.sqrt(tl.sqrt(tl.where(squares == 0, 1.0, squares)))).to(tl.float32)[:, None]


@triton.jit
def _squares(values: tl.tensor) -> tl.tensor:
    wide = values.to(tl.float64)  # the square of a tiny fp32 value is zero in fp32
    return tl.sum(wide * wide, axis=1)


@triton.jit
def _store_lengths(at: tl.tensor, squares: tl.tensor, root: tl.tensor, inside: tl.tensor) -> None:
    inverse = 1.0 / root  # another fp64 root would spill registers
    tl.store(at, tl.where(squares[:, None] == 0, 0.0, inverse * inverse), inside)


# The integers have no annotation. Triton would read `int` as i32 and stop specialising a stride of 1,
# which turns the 16-byte loads into scalar ones.
@triton.jit
def _pack_kernel(  # type: ignore[no-untyped-def]
    source: tl.tensor,
    out: tl.tensor,
    lengths: tl.tensor,
    count,
    length,
    image_stride,
    slice_stride,
    value_stride,
    out_stride,
    SLICES: tl.constexpr,
    VALUES: tl.constexpr,
    ONE_READ: tl.constexpr,
    LENGTHS: tl.constexpr,
) -> None:
    groups = tl.cdiv(count, SLICES)
    image = (tl.program_id(0) // groups).to(tl.int64)
    slices = ((tl.program_id(0) % groups) * SLICES + tl.arange(0, SLICES)).to(tl.int64)[:, None]
    values = tl.arange(0, VALUES).to(tl.int64)[None, :]
    source += image * image_stride + slices * slice_stride
    out += image * out_stride + slices * length

    if ONE_READ:
        inside = (slices < count) & (values < length)
        block = tl.load(source + values * value_stride, inside, other=0.0).to(tl.float32)
        total = _squares(block)
        root = _root_scale(total)
        if LENGTHS:
            _store_lengths(lengths + image * count + slices, total, root, slices < count)
        tl.store(out + values, (block * root * root).to(out.dtype.element_ty), inside)
    else:
        # `while`, because Triton 3.6's interpreter fails on a run-time `range` bound.
        total = tl.zeros([SLICES], tl.float64)
        start = 0
        while start < length:
            inside = (slices < count) & (start + values < length)
            total += _squares(tl.load(source + (start + values) * value_stride, inside, other=0.0))
            start += VALUES
        root = _root_scale(total)
        if LENGTHS:
            _store_lengths(lengths + image * count + slices, total, root, slices < count)
        start = 0
        while start < length:
            inside = (slices < count) & (start + values < length)
            block = tl.load(source + (start + values) * value_stride, inside, other=0.0).to(tl.float32)
            tl.store(out + start + values, (block * root * root).to(out.dtype.element_ty), inside)
            start += VALUES


@dataclass(frozen=True)
class Blocking:
    """The block that one program handles."""

    slices: int
    values: int
    one_read: bool

    @property
    def warps(self) -> int:
        return max(4, self.slices * self.values // 1024)


def blocking(length: int, interleaved: bool, itemsize: int = 4) -> Blocking:
    """Choose a block of whole slices if they fit. Interleaved slices are grouped, to read whole sectors."""
    min_slices = SECTOR // itemsize if interleaved else 1
    values = triton.next_power_of_2(length)
    if min_slices * values > MAX_VALUES:
        return Blocking(min_slices, 2 * MIN_VALUES // min_slices, one_read=False)
    return Blocking(min(256, max(min_slices, MIN_VALUES // values)), values, one_read=True)


def pack_triton(
    slices: Tensor,  # [B, S, L], any strides
    out: Tensor,  # [B, S * L]
    lengths: Tensor | None = None,  # [B, S] fp32
) -> None:
    """As `pack_torch`, in one launch. Only a slice too long for the registers is read twice."""
    check_pack(slices, out, lengths)
    images, count, length = slices.shape
    block = blocking(length, length > 1 and slices.stride(2) != 1, slices.itemsize)
    _pack_kernel[(images * triton.cdiv(count, block.slices),)](
        slices,
        out,
        out if lengths is None else lengths,
        count,
        length,
        *slices.stride(),
        out.stride(0),
        SLICES=block.slices,
        VALUES=block.values,
        ONE_READ=block.one_read,
        LENGTHS=lengths is not None,
        num_warps=block.warps,
    )
