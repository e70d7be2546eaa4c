"""A GPU's rounding: tensor cores take fp16, bf16 or TF32 and sum in fp32. Autocast chooses the types.

The small bias with which real tensor cores round their sums is not simulated.
"""

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from earsweep.features.forward_tracer import tensors_in

CONVOLUTIONS = {"conv1d", "conv2d", "conv3d", "conv_transpose2d"}
PRODUCTS = {"linear", "mm", "bmm", "matmul", "__matmul__", "addmm", "addmm_", "baddbmm", "einsum"}
AUTOCAST_TO_FP32 = {"layer_norm", "group_norm", "softmax", "log_softmax", "cross_entropy"}


def tf32(values):
    """Round fp32 to 10 bits of mantissa."""
    rounded = (values.detach().view(torch.int32) + 0x1000).bitwise_and_(-0x2000).view(torch.float32)
    return values + (rounded - values.detach()) if values.requires_grad else rounded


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
        return _with(lambda t: t.to(narrow).float(), func, args, kwargs).to(result)
    switch = torch.backends.cudnn.conv if name in CONVOLUTIONS else torch.backends.cuda.matmul
    if dtypes == {torch.float32} and switch.fp32_precision == "tf32":
        factors = slice(1, 3) if "add" in name else slice(None) if name == "einsum" else slice(2)
        args = list(args)
        args[factors] = tree_map_only(Tensor, tf32, args[factors])
    return func(*args, **kwargs)
