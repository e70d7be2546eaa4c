"""A GPU's rounding: tensor cores take fp16, bf16 or TF32 and sum in fp32. Autocast chooses the types.

The bias of the tensor cores' sums is simulated where it shows: in products of fp16 with an fp32 result.
"""

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from earsweep.features.forward_tracer import tensors_in
from tests.simulated_gpu.machine import MULTIPROCESSORS

CONVOLUTIONS = {"conv1d", "conv2d", "conv3d", "conv_transpose2d"}
PRODUCTS = {"linear", "mm", "bmm", "matmul", "__matmul__", "addmm", "addmm_", "baddbmm", "einsum"}
AUTOCAST_TO_FP32 = {"layer_norm", "group_norm", "softmax", "log_softmax", "cross_entropy"}
GEMM_TILE = 128  # side of the square that one multiprocessor computes
MAX_PARTS, MIN_PART = 16, 1024  # of a split inner dimension, and values in each


def tf32(values):
    """Round fp32 to 10 bits of mantissa."""
    rounded = (values.detach().view(torch.int32) + 0x1000).bitwise_and_(-0x2000).view(torch.float32)
    return values + (rounded - values.detach()) if values.requires_grad else rounded


def inner_parts(rows, columns, inner):
    """cuBLAS fills the multiprocessors that a small product leaves idle by splitting its inner dimension."""
    tiles = -(-rows // GEMM_TILE) * -(-columns // GEMM_TILE)
    return max(1, min(MULTIPROCESSORS // tiles, MAX_PARTS, inner // MIN_PART))


def truncated_product(left, right):
    """left @ right of fp16 values in fp32, less what an H100's tensor cores lose on average.

    They add 16 terms at a time to the running sum. Each term is cut towards zero at a quarter of that sum's
    last place, and the new sum at its last place. The parts of a split sum are smaller, and so lose less.
    """
    left, right = left.float(), right.float()
    exact, signs = left @ right, left.sign() @ right.sign()
    inner = len(right)
    # The running sum is half of the whole on average, and fp32's last place is 0.72 * 2^-23 of a value.
    last_place = exact.abs() * (0.36 * 2**-23 / inner_parts(*exact.shape, inner))
    return exact - last_place * (signs / 8 + exact.sign() * (inner / 32))


def _with(convert, func, args, kwargs):
    args, kwargs = tree_map_only(Tensor, convert, (args, kwargs))
    return func(*args, **kwargs)


def as_on_a_gpu(func, name, args, kwargs):
    autocast = torch.is_autocast_enabled("cuda")
    if autocast and name in AUTOCAST_TO_FP32:
        return _with(lambda t: t.float() if t.is_floating_point() else t, func, args, kwargs)
    if autocast and name == "scaled_dot_product_attention":
        narrow = torch.get_autocast_dtype("cuda")
        found = _with(lambda t: t.to(narrow).float() if t.is_floating_point() else t, func, args, kwargs)
        return found.to(narrow)
    if name not in CONVOLUTIONS | PRODUCTS:
        return func(*args, **kwargs)
    dtypes = {tensor.dtype for tensor in tensors_in([args, kwargs])}
    narrow = torch.bfloat16 if torch.bfloat16 in dtypes else torch.float16
    narrow = torch.get_autocast_dtype("cuda") if autocast else narrow
    if name != "addmm_" and (dtypes == {narrow} or (autocast and torch.float64 not in dtypes)):
        result = kwargs.pop("out_dtype", narrow)
        if name == "mm" and (narrow, result) == (torch.float16, torch.float32):
            return truncated_product(*args)
        return _with(lambda t: t.to(narrow).float(), func, args, kwargs).to(result)
    switch = torch.backends.cudnn.conv if name in CONVOLUTIONS else torch.backends.cuda.matmul
    if dtypes == {torch.float32} and switch.fp32_precision == "tf32":
        factors = slice(1, 3) if "add" in name else slice(None) if name == "einsum" else slice(2)
        args = list(args)
        args[factors] = tree_map_only(Tensor, tf32, args[factors])
    return func(*args, **kwargs)
