import json

import numpy as np
import pytest
import torch
import zarr
from torch import nn

import earsweep
from tests.support import python

# torch cannot unset a switch, so each way of setting them gets a process of its own, by a fork.
SCRIPT = """
import json, os, sys, torch
from earsweep.core.precision import fp32_precision

b = torch.backends
KERNELS = ["b.cudnn.conv", "b.cuda.matmul", "b.mkldnn.conv", "b.mkldnn.matmul"]
READINGS = [f"{name}.fp32_precision" for name in ("b", "b.cudnn", "b.cudnn.rnn", *KERNELS)]
READINGS += ["b.cudnn.allow_tf32", "b.cuda.matmul.allow_tf32", "torch.get_float32_matmul_precision()"]

def read(expression):
    try:
        return eval(expression)
    except RuntimeError:
        return "raises"

def state():
    # With the top switch turned too, to show which switches still follow it.
    found, top = [*map(read, READINGS)], b.fp32_precision
    b.fp32_precision = "ieee" if top == "tf32" else "tf32"
    found += map(read, READINGS)
    b.fp32_precision = top
    return found

for setting in sys.argv[1:]:
    if child := os.fork():
        os.waitpid(child, 0)
        continue
    exec(setting)
    before, inside = state(), []
    for device, kernels in ((torch.device("cuda"), KERNELS[:2]), (torch.device("cpu"), KERNELS[2:])):
        with fp32_precision("ieee", device):
            with fp32_precision("tf32", device):
                inside += [eval(name).fp32_precision for name in kernels]
            inside += [eval(name).fp32_precision.replace("none", "ieee") for name in kernels]
    print(json.dumps([before, inside, state()]), flush=True)
    os._exit(0)
"""
SETTINGS = [
    "pass",
    "b.cudnn.allow_tf32 = False",
    "b.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
    "b.fp32_precision = 'tf32'",
    "b.cudnn.fp32_precision = 'tf32'",
    "b.cudnn.conv.fp32_precision = 'ieee'",
    "b.cuda.matmul.fp32_precision = 'tf32'; b.cudnn.allow_tf32 = True",
]


def test_a_job_computes_as_it_was_asked_and_leaves_the_callers_switches():
    done = python("-c", SCRIPT, *SETTINGS)
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(results) == len(SETTINGS), done.stderr
    for setting, (before, inside, after) in zip(SETTINGS, results, strict=True):
        assert inside == ["tf32", "tf32", "ieee", "ieee"] * 2 and after == before, setting


@pytest.mark.gpu
def test_tf32_rounds_the_network_on_a_gpu_and_nothing_on_a_cpu(own_ears, tmp_path, caplog):
    model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.Conv2d(64, 64, 3))

    def layer(device, precision):
        job = {
            "model": model,
            "size": 16,
            "decoder": "pillow",
            "out": tmp_path / f"{device}-{precision}.zarr",
        }
        store = earsweep.extract(own_ears, device=device, precision=precision, **job).out
        return zarr.open_array(store / "layers/1")[:]

    exact = layer("cpu", "fp32")
    assert np.abs(layer("cuda", "fp32") - exact).max() < 2e-5 and "TF32" not in caplog.text
    assert np.array_equal(layer("cpu", "tf32"), exact) and "TF32 needs a GPU" in caplog.text
    if torch.cuda.get_device_capability() >= (8, 0):
        assert 2e-5 < np.abs(layer("cuda", "tf32") - exact).max() < 1e-2
