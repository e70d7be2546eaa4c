"""Tensors stay in host memory. This mode makes those with a tagged storage behave as CUDA tensors do."""

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from earsweep.features.forward_tracer import tensors_in
from tests.simulated_gpu.arithmetic import as_on_a_gpu
from tests.simulated_gpu.machine import GPU, Fault, allocation_of

# The host needs their values, or the size of their result.
WAITING = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__", "__repr__"}
WAITING |= {"__format__", "equal", "allclose", "nonzero", "argwhere", "unique", "masked_select", "bincount"}
WAITING |= {"linalg_solve", "linalg_inv", "linalg_eigh", "linalg_cholesky", "__reduce_ex__"}
# They read only the shape or the type of their other tensors.
MAY_MIX = {"_has_compatible_shallow_copy_type", "__set__", "view_as", "expand_as", "result_type", "_parse_to"}
METADATA = {"__len__", "dim", "size", "stride", "numel", "data_ptr", "is_contiguous", "is_floating_point"}
FROM_HOST = {"tensor", "as_tensor", "asarray", "new_tensor"}
UNINITIALISED = {"empty", "empty_like", "new_empty"}
IN_PLACE = {f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "or", "and", "xor")} | {"__setitem__"}
INDEXING = {"__getitem__", "__setitem__", "index_put_", "index_put"}
MAX_POISONED = 2**26  # bytes


def _index(tensor):
    tag = allocation_of(tensor)
    return tag and tag.index


def _target(device):
    """The index of a device, or None for the host."""
    on_gpu = isinstance(device, int) or torch.device(device).type == "cuda"
    return GPU.index_of(device) if on_gpu else None


def _is_pinned(tensor):
    return getattr(tensor.untyped_storage(), "pinned", False)


def _pinned(tensor):
    GPU.pin(tensor.untyped_storage())
    return tensor


def _require_arrived(tensor):
    if not getattr(tensor.untyped_storage(), "arrival", GPU.finished) <= GPU.finished:
        raise Fault("the host reads a non-blocking copy that it has not waited for")


def _transfer(source, target, non_blocking):
    """Account for a copy whose values are already in place."""
    read, written = allocation_of(source), allocation_of(target)
    if not read:
        _require_arrived(source)
    if not (read or written):
        return
    if read and written and read.index != written.index:  # torch orders the two devices' streams round it
        GPU.stream(written.index).wait_stream(GPU.launch("a copy", [read], []))
        read, between = None, True
    else:
        between = read and written
    stream = GPU.launch("a copy", [read] if read else [], [written] if written else [])
    if between:
        return
    way = "to the GPU" if written else "to the host"
    GPU.count(f"copies {way}")
    GPU.count(f"bytes {way}", target.nbytes)
    if not (non_blocking and _is_pinned(source if written else target)):
        GPU.wait(f"copy {way}", stream.clock)
    elif read:
        target.untyped_storage().arrival = stream.clock.copy()


def _moved(tensor, index, dtype=None, non_blocking=False, copy=False, memory_format=None):
    stays = index == _index(tensor)
    result = tensor.to(
        dtype or tensor.dtype, copy=copy or not stays, memory_format=memory_format or torch.preserve_format
    )
    if result is not tensor:
        if index is not None:
            GPU.adopt(result, index)
        _transfer(tensor, _pinned(result) if non_blocking and index is None else result, non_blocking)
    return result


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        return _moved(tensor, _index(args[0]), args[0].dtype, copy=copy, **kwargs)
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    index = _index(tensor) if device is None else _target(device)
    return _moved(tensor, index, dtype, non_blocking, copy, layout)


def _copy(target, source, non_blocking=False):
    target.copy_(source)
    _transfer(source, target, non_blocking)
    return target


def _numpy(tensor, force=False):
    if allocation_of(tensor) and not force:
        raise Fault("can't convert a cuda tensor to numpy")
    _require_arrived(tensor)
    return _moved(tensor, None).numpy(force=force)


def _pin(tensor):
    if allocation_of(tensor):
        raise Fault("only CPU tensors can be pinned")
    return tensor if _is_pinned(tensor) else _pinned(tensor.clone())


METHODS = {
    "to": _to,
    "cpu": lambda tensor: _moved(tensor, None),
    "cuda": lambda tensor, device=None, non_blocking=False: _moved(
        tensor, GPU.index_of(device), non_blocking=non_blocking
    ),
    "type_as": lambda tensor, other: _to(tensor, other),
    "copy_": _copy,
    "numpy": _numpy,
    "__array__": lambda tensor, dtype=None: np.asarray(_numpy(tensor), dtype),
    "pin_memory": _pin,
    "is_pinned": _is_pinned,
    "get_device": lambda tensor: -1 if (index := _index(tensor)) is None else index,
}


def _attribute(getter, tensor):
    name, tag = getattr(getter.__self__, "__name__", ""), allocation_of(tensor)
    if tag and name in ("device", "is_cuda", "is_cpu"):
        return torch.device("cuda", tag.index) if name == "device" else name == "is_cuda"
    value = getter(tensor)
    if tag and name == "grad" and value is not None and not allocation_of(value):
        GPU.adopt(value, tag.index)  # autograd made it, out of this mode's sight
    return value


def _indices(key):
    parts = key if isinstance(key, tuple) else (key,)
    return [part for part in parts if isinstance(part, Tensor | np.ndarray | list | range)]


def _indexing_wait(key):
    """Why indexing a GPU's tensor with `key` makes the host wait, if it does."""
    for part in _indices(key):
        if not (isinstance(part, Tensor) and allocation_of(part)):
            return "index from the host" if np.ndim(part) else None
        if part.dtype == torch.bool or not part.ndim:
            return "index by a mask or a scalar"
    return None


def _check_devices(name, args, tensors, written):
    on_host = [tensor for tensor in tensors if not allocation_of(tensor)]
    if name in INDEXING and allocation_of(args[0]):  # its indices may come from the host
        on_host = [tensor for tensor in tensors_in(args[2:]) if not allocation_of(tensor)]
    devices = {_index(tensor) for tensor in tensors} - {None}
    if len(devices) > 1 or any(t.ndim or any(t is each for each in written) for t in on_host):
        raise Fault(f"{name}: expected all tensors to be on the same device")


def _written(name, args, kwargs):
    in_place = name in IN_PLACE or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
    return list(tensors_in([args[:1] if in_place else (), kwargs.get("out")]))


def _run(func, name, args, kwargs):
    tensors = list(tensors_in([args, kwargs]))
    tags = [tag for tensor in tensors if (tag := allocation_of(tensor))]
    index, pinned = tags[0].index if tags else None, kwargs.pop("pin_memory", False)
    if (device := kwargs.get("device")) is not None and str(device) != "meta":
        index, kwargs["device"] = _target(device), "cpu"
    if name in FROM_HOST and (tags or index is not None):
        made = func(*args, **kwargs)
        return _moved(made, index, copy=bool(tags) and name != "as_tensor")
    if index is None:
        for tensor in tensors:
            _require_arrived(tensor)
        return _pinned(func(*args, **kwargs)) if pinned else func(*args, **kwargs)

    written = _written(name, args, kwargs)
    if name == "__setitem__" and isinstance(args[2], Tensor) and not _indices(args[1]):
        _copy(args[0][args[1]], args[2])
        return None
    if tags and "device" not in kwargs and name not in MAY_MIX:
        _check_devices(name, args, tensors, written)

    result = as_on_a_gpu(func, name, args, kwargs)
    fresh = [] if name in MAY_MIX else [t for t in tensors_in(result) if not allocation_of(t)]
    for tensor in fresh:
        if not allocation_of(tensor):  # results may share one storage
            GPU.adopt(tensor, index)
    if name in UNINITIALISED:
        if result.nbytes <= MAX_POISONED:
            result.untyped_storage().fill_(255)  # NaN, in every floating-point type
        return result
    wait = _indexing_wait(args[1]) if name in INDEXING else name if name in WAITING else None
    if fresh or written or wait:
        stream = GPU.launch(name, tags, [allocation_of(tensor) for tensor in (*fresh, *written)])
        if wait:
            GPU.wait(wait, stream.clock)
    return result


def _dispatch(func, name, args, kwargs):
    if name == "__get__":
        return _attribute(func, args[0])
    if name == "__setitem__" and not allocation_of(args[0]) and not _indices(args[1]):
        return _copy(args[0][args[1]], args[2]) if isinstance(args[2], Tensor) else func(*args)
    if name in METHODS:
        return METHODS[name](*args, **kwargs)
    return _run(func, name, args, kwargs)


class SimulatedMode(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in METADATA or not GPU.active:  # a thread may outlive the simulation
            return func(*args, **kwargs)
        if not (graph := GPU.capture):
            return _dispatch(func, name, args, dict(kwargs))
        graph.will_write(written := _written(name, args, kwargs))
        result = _dispatch(func, name, args, dict(kwargs))
        if written or list(tensors_in(result)):
            graph.record(func, args, kwargs, result)
        return result
