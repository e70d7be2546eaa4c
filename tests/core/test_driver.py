import ctypes
import json
import shutil
import subprocess
import tomllib

import pytest

from earsweep.core.driver import EXTRAS, Driver, advice, find_driver, matching_extra
from tests.support import ROOT, call

pytestmark = pytest.mark.quick

NVML = """
#include <stdio.h>
int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "535.104.05"); return 0; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { *version = 12020; return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 1; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **card) { return 0; }
int nvmlDeviceGetCudaComputeCapability(void *card, int *major, int *minor) { *major = 7; return *minor = 0; }
"""


@pytest.mark.parametrize(
    ("driver", "torch_cuda", "extra", "said"),
    [
        ("13.0", "13.0", "gpu", "fits is `gpu`"),
        ("13.2", "12.8", "gpu-cu12", "fits is `gpu-cu12`"),
        ("12.4", "12.8", "gpu-cu12", "fits is `gpu-cu12`"),
        ("12.4", "13.0", "gpu-cu12", "Install a torch for CUDA 12, then the extra `gpu-cu12`"),
        ("13.0", None, "gpu", "Install a torch for CUDA 13"),
        ("11.8", "12.8", None, "needs CUDA 12 or later"),
        (None, "13.0", "gpu", "no NVIDIA driver"),
    ],
)
def test_the_extra_fits_both_the_driver_and_torch(driver, torch_cuda, extra, said):
    driver = driver and Driver("1.0", driver)
    assert matching_extra(driver, torch_cuda) == extra and said in advice(driver, torch_cuda)


@pytest.mark.parametrize("torch_cuda", ["13.0", "12.8", "12.6", None])
def test_a_card_before_sm_75_gets_cuda_12_6(torch_cuda):
    v100, t4 = Driver("1.0", "13.0", (7, 0)), Driver("1.0", "13.0", (7, 5))
    assert matching_extra(v100, torch_cuda) == "gpu-cu12" and "`gpu-cu12`" in advice(v100, torch_cuda)
    assert ("Install a torch for CUDA 12.6" in advice(v100, torch_cuda)) == (torch_cuda != "12.6")
    assert "Install a torch for CUDA 12.6" not in advice(t4, torch_cuda)


def test_each_extra_has_the_wheels_of_its_cuda():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for major, name in EXTRAS.items():
        assert f"cupy-cuda{major}x>=14.1,<15" in extras[name]


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler for the stand-in driver")
def test_doctor_names_the_driver_that_its_library_reports(tmp_path, monkeypatch):
    library, load = tmp_path / "nvml.so", ctypes.CDLL
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=NVML.encode(), check=True)
    monkeypatch.setattr(
        ctypes, "CDLL", lambda name, *a, **k: load(library if "nvidia-ml" in str(name) else name, *a, **k)
    )
    assert find_driver() == ("535.104.05", "12.2", (7, 0))
    found = json.loads(call("doctor", "--device", "cpu", "--json").stdout)
    assert (found["driver"], found["cuda"], found["extra"]) == ("535.104.05", "12.2", "gpu-cu12")
