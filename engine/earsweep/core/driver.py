"""Detect the NVIDIA driver, and choose the pip extra whose wheels run on it."""

import ctypes
from typing import NamedTuple

EXTRAS = {12: "gpu-cu12", 13: "gpu"}  # by CUDA's major version
MIN_CAPABILITY = (7, 5)  # of CUDA 13, and of torch's wheels after those for CUDA 12.6
FOR_OLD_CARDS = f"Install a torch for CUDA 12.6, then the extra `{EXTRAS[12]}`"


class Driver(NamedTuple):
    version: str
    cuda: str  # the newest CUDA version that the driver supports
    capability: tuple[int, int] | None = None  # of the newest card

    @property
    def has_old_cards(self) -> bool:
        return self.capability is not None and self.capability < MIN_CAPABILITY


def find_driver() -> Driver | None:
    """Query NVML for the driver, or return None. This works even if torch's CUDA is too new to start."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    if nvml.nvmlInit_v2():
        return None
    version, cuda = ctypes.create_string_buffer(80), ctypes.c_int()
    nvml.nvmlSystemGetDriverVersion(version, len(version))
    nvml.nvmlSystemGetCudaDriverVersion_v2(ctypes.byref(cuda))
    capability = _newest_card(nvml)
    nvml.nvmlShutdown()
    return Driver(version.value.decode(), f"{cuda.value // 1000}.{cuda.value % 1000 // 10}", capability)


def _newest_card(nvml: ctypes.CDLL) -> tuple[int, int] | None:
    count, card, major, minor = ctypes.c_uint(), ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    found = []
    for index in range(count.value):
        if nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(card)):  # it may be another job's
            continue
        if not nvml.nvmlDeviceGetCudaComputeCapability(card, ctypes.byref(major), ctypes.byref(minor)):
            found.append((major.value, minor.value))
    return max(found, default=None)


def _major(version: str) -> int:
    return int(version.partition(".")[0])


def matching_extra(driver: Driver | None, torch_cuda: str | None) -> str | None:
    """Return the extra for the older of the driver's and torch's CUDA versions, or None if it is too old.

    A driver also runs older CUDA versions, and CuPy should load the same libraries as torch.
    """
    versions = [_major(version) for version in (driver and driver.cuda, torch_cuda) if version]
    newest = 12 if driver and driver.has_old_cards else max(EXTRAS)
    return EXTRAS.get(min([*versions, newest]))


def dali_extra(torch_cuda: str | None) -> str:
    """Return the extra that installs DALI here. The `dali` extra needs a driver for CUDA 13."""
    return EXTRAS[12] if matching_extra(find_driver(), torch_cuda) == EXTRAS[12] else "dali"


def advice(driver: Driver | None, torch_cuda: str | None) -> str:
    """Return the line of `doctor` that gives the driver and CUDA versions and says what to install."""
    found = f"{driver.version}, up to CUDA {driver.cuda}" if driver else "no NVIDIA driver found"
    found += f"; torch is for CUDA {torch_cuda}" if torch_cuda else "; torch is without CUDA"
    if not (extra := matching_extra(driver, torch_cuda)):
        return f"{found}. earsweep needs CUDA {min(EXTRAS)} or later"
    if driver and driver.has_old_cards and torch_cuda != "12.6":
        return f"{found}. The card is older than sm_75. {FOR_OLD_CARDS}"
    if driver and (not torch_cuda or _major(torch_cuda) > _major(driver.cuda)):
        return f"{found}. Install a torch for CUDA {_major(driver.cuda)}, then the extra `{extra}`"
    return f"{found}. The extra that fits is `{extra}`"
