"""The compute device, chosen once at the top of a job."""

import logging
import mmap
import platform
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import TypeVar

import numpy as np
import psutil
import torch

from earsweep.core import tuning
from earsweep.core.caller import caller_independent
from earsweep.core.driver import FOR_OLD_CARDS, MIN_CAPABILITY
from earsweep.core.errors import EarsweepError, first_line
from earsweep.core.memory import free_host_memory, peak_host_memory
from earsweep.core.precision import fp32_precision
from earsweep.core.version import versions

log = logging.getLogger(__name__)

Module = TypeVar("Module", bound=torch.nn.Module)

# The wording of CUDA and Triton; of cuBLAS, cuDNN and nvJPEG; and of DALI, Thrust and torch on a CPU.
_OUT_OF_MEMORY = re.compile(
    r"out.of.memory|MemoryAllocation|_ALLOC(ATION|ATOR)?_FAIL"
    r"|CUDA allocation failed|can't allocate|bad_alloc",
    re.IGNORECASE,
)


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def choose_device(name: str) -> torch.device:
    """Return the device for `auto`, `cpu`, `cuda` or `cuda:N`. Raise if that GPU is absent or unusable."""
    count = torch.cuda.device_count() if name != "cpu" and torch.cuda.is_available() else 0
    if name == "auto" and not count:
        log.info("No GPU found: running on the CPU.")
    if name == "cpu" or (name == "auto" and not count):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= count:
        raise EarsweepError(
            f"--device {name}: torch sees {count} CUDA device(s). "
            "Use --device cpu, or run `earsweep doctor` to see what is missing."
        )
    if not (cause := missing_code(index)):
        return torch.device("cuda", index)
    if name != "auto":
        raise EarsweepError(f"--device {name}: {cause}, or use --device cpu.")
    log.warning("Running on the CPU: %s.", cause)
    return torch.device("cpu")


def missing_code(index: int) -> str | None:
    """Say why torch's kernels cannot run on this GPU and what to install, or return None if they can."""
    card = torch.cuda.get_device_capability(index)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # Machine code runs on later cards of its own major version, and PTX (`compute`) on all later cards.
    if not built or any(
        (int(major), int(minor)) <= card and (kind == "compute" or int(major) == card[0])
        for kind, major, minor in built
    ):
        return None
    remedy = FOR_OLD_CARDS if card < MIN_CAPABILITY else "Install a torch for a newer CUDA"
    name = torch.cuda.get_device_name(index)
    return f"this torch has no code for the {name} (sm_{card[0]}{card[1]}). {remedy}"


@contextmanager
def use_device(name: str) -> Iterator[torch.device]:
    """Make the named device current, turn TF32 off, and explain out-of-memory errors to the user."""
    device = choose_device(name)
    with (
        explained_oom(device),
        caller_independent(),
        fp32_precision("ieee", device),
        current_device(device),
    ):
        yield device


def current_device(device: torch.device) -> AbstractContextManager[None]:
    """Return a context in which this thread's current GPU is `device`, if that is one."""
    return torch.cuda.device(device) if is_gpu(device) else nullcontext()


@contextmanager
def explained_oom(device: torch.device) -> Iterator[None]:
    """Turn any library's out-of-memory error into one that tells the user what to do."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise EarsweepError(
            f"The job ran out of memory on {device} ({first_line(error)}). Finished work is kept: free some, "
            "or run again with a smaller model, --size, --memory or --batch."
        ) from error


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error is a failed allocation. Most libraries say so only in the message."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):  # CuPy's is a `MemoryError`
        return True
    return not isinstance(error, EarsweepError) and bool(_OUT_OF_MEMORY.search(str(error)))


def release_cached_memory() -> None:
    """Free what torch, CuPy and DALI hold unused on the GPU. Each has a pool that the others cannot use.

    It waits for the whole device, so it has no place in a loop.
    """
    if not torch.cuda.is_available():
        return
    torch.cuda.empty_cache()
    for name in ("earsweep_kernels.cupy_ops", "earsweep.imaging.dali"):
        if name in sys.modules:
            import_module(name).free_pool()  # it waits if another thread is still importing the module


def to_device(values: torch.Tensor | np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy values to the device. A copy to a GPU uses pinned memory, so the host does not wait.

    It would wait for any other copy, such as the one that indexing a GPU tensor with a list makes.
    """
    values = torch.as_tensor(values)
    if is_gpu(device) and not values.is_cuda:
        return values.contiguous().pin_memory().to(device, non_blocking=True)
    return values.to(device)


def move_module(module: Module, device: torch.device) -> Module:
    """Move a module's weights in place, and keep their layout. The host does not wait for a GPU."""

    def move(values: torch.Tensor) -> torch.Tensor:
        if is_gpu(device) and not values.is_cuda:
            return values.clone().pin_memory().to(device, non_blocking=True)  # a clone's values never overlap
        return values.to(device)

    return module._apply(move)


def to_host(*tensors: torch.Tensor) -> list[np.ndarray]:
    """Copy tensors from one device to NumPy arrays, with a single synchronisation."""
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    synchronize(tensors[0].device)
    return [copy.numpy() for copy in copies]


def start_copy_to_host(values: torch.Tensor) -> Callable[[], np.ndarray]:
    """Queue a copy, and return a function that waits for it. Another thread may call that function."""
    copy = torch.empty(values.shape, dtype=values.dtype, pin_memory=values.is_cuda)
    copy.copy_(values, non_blocking=values.is_cuda)
    copied = torch.cuda.current_stream(values.device).record_event() if values.is_cuda else None

    def wait() -> np.ndarray:
        if copied:
            copied.synchronize()
        return copy.numpy()

    return wait


def allocate(size: int, device: torch.device) -> torch.Tensor:
    """Allocate a large uint8 buffer.

    On a CPU, page faults cost more than filling the buffer. So it comes from NumPy, which unlike torch asks
    for huge pages, and all threads touch its pages at once here.
    """
    if device.type != "cpu":
        return torch.empty(size, dtype=torch.uint8, device=device)
    pages = torch.from_numpy(np.empty(size, np.uint8))
    pages[:: mmap.PAGESIZE].fill_(1)
    return pages


def synchronize(device: torch.device) -> None:
    """Wait for this thread's CUDA stream. Other streams keep running."""
    if is_gpu(device):
        torch.cuda.current_stream(device).synchronize()


def free_memory(device: torch.device) -> int:
    """Return the free bytes on the device. On a GPU, cached memory is released first."""
    if device.type == "cpu":
        return free_host_memory()
    release_cached_memory()
    return torch.cuda.mem_get_info(device)[0]


def default_budget(device: torch.device, reserved: int = 0) -> int:
    """Return the default memory budget: a share of what is free once `reserved` bytes are set aside."""
    return max(0, int((free_memory(device) - reserved) * tuning.BUDGET_SHARE(device)))


def used_memory(device: torch.device) -> int:
    """Return the bytes that this process currently uses on the device."""
    return torch.cuda.memory_allocated(device) if is_gpu(device) else psutil.Process().memory_info().rss


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the hardware multiplies in bf16. Emulated, it is slower than fp32."""
    if is_gpu(device):
        return torch.cuda.get_device_capability(device) >= (8, 0)
    features: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()  # an older torch cannot tell
    return bool(features.get("amx_bf16") or features.get("avx512_bf16"))


def fastest_float(device: torch.device) -> torch.dtype:
    """Return the type in which a network that tolerates 16 bits runs fastest."""
    if is_gpu(device):
        return torch.float16
    return torch.bfloat16 if has_bfloat16(device) else torch.float32


def has_int8(device: torch.device) -> bool:
    """Whether the device has int8 tensor cores, as cards from Turing on do."""
    return is_gpu(device) and torch.cuda.get_device_capability(device) >= (7, 5)


def has_tf32(device: torch.device) -> bool:
    """Return whether the hardware multiplies in TF32. Without it, torch silently computes in fp32."""
    return is_gpu(device) and torch.cuda.get_device_capability(device) >= (8, 0)


def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if is_gpu(device) else 1


def count_gpus(name: str) -> int:
    """Return how many GPUs workers can be spread over under `--device name`: 0 for `cpu` or `cuda:N`."""
    usable = name in ("auto", "cuda") and torch.cuda.is_available() and not missing_code(0)
    return torch.cuda.device_count() if usable else 0


def peak_memory(device: torch.device) -> dict[str, int]:
    """Return this process's peak bytes on the host and, if it uses one, on the GPU."""
    peaks = {"host": peak_host_memory()}
    if is_gpu(device):
        peaks["gpu"] = torch.cuda.max_memory_allocated(device)
    return peaks


def hardware(device: torch.device) -> dict[str, str | int]:
    """Describe the CPU, the thread count and the GPU."""
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = model[1] if model else platform.machine()
    found: dict[str, str | int] = {"cpu": cpu, "threads": torch.get_num_threads()}
    if is_gpu(device):
        found["gpu"] = torch.cuda.get_device_name(device)
    return found


def provenance(device: torch.device) -> dict[str, object]:
    """Return the library versions and the hardware, as every output folder records them."""
    return {"versions": versions(), "hardware": hardware(device)}
