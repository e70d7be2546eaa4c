"""`doctor`: each back end, checked on this hardware."""

import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from earsweep.alignment import warp
from earsweep.core.device import hardware, use_device
from earsweep.core.driver import advice, dali_extra, find_driver, fitting_extra
from earsweep.core.errors import first_line
from earsweep.core.progress import Progress
from earsweep.core.version import versions
from earsweep.data.synthetic import write_ears
from earsweep.features import handcrafted
from earsweep.imaging.pixels import MAX_DISAGREEMENT, dali_decoder, disagreement
from earsweep.jobs.results import Check, Diagnosis
from earsweep.scoring import comparator
from earsweep.scoring.backend import (
    CHECKS,
    MAX_PRODUCT_ERROR,
    Backend,
    choose_backend,
    product_error,
    tile_error,
    with_gpu_op,
)
from earsweep.settings.sweeping import DoctorSettings
from earsweep.store.features import FeatureStore

LONG_SUM = 800_000  # values, about the largest layer of ResNet-50


def doctor(settings: DoctorSettings, progress: Progress) -> Diagnosis:
    with use_device(settings.device) as device:
        on_gpu = device.type == "cuda"
        twins = Backend(device, torch.float16) if on_gpu else choose_backend(device)
        errors = {op: check for op, (check, _) in CHECKS.items()}
        errors["product"] = partial(product_error, values=LONG_SUM)
        against = {"pack": "its twin", "product": f"float64 at {LONG_SUM:,} values", "sort": "its twin"}

        def op_check(name: str, op: str, backend: Callable[[], Backend]) -> Check:
            return _measure(f"{name} {op}", lambda: errors[op](backend()), CHECKS[op][1], against[op])

        driver = find_driver()
        gpu_extra = fitting_extra(driver, torch.version.cuda)
        checks = [
            Check("cuda", on_gpu, None, torch.cuda.get_device_name(device) if on_gpu else _why_no_gpu()),
            Check("driver", driver is not None, None, advice(driver, torch.version.cuda)),
        ]
        checks.append(op_check(twins.names()["product"], "product", lambda: twins))
        if not on_gpu:
            checks += [op_check("numba", "pack", lambda: twins), op_check("numpy", "sort", lambda: twins)]
        if on_gpu and find_spec("triton"):
            for name, error, limit in (
                ("fan", warp.kernel_error, warp.MAX_ERROR),
                ("lbp", partial(handcrafted.kernel_error, "lbp"), handcrafted.MAX_ERROR),
                ("hog", partial(handcrafted.kernel_error, "hog"), handcrafted.MAX_ERROR),
                ("chi-square", comparator.chi_square_error, comparator.MAX_ERROR),
            ):
                checks.append(_measure(f"triton {name}", partial(error, device), limit, "its twin"))
        for library, op in (("triton", "pack"), ("cupy", "product"), ("cupy", "sort")):
            if not find_spec(library):
                checks.append(_absent(f"{library} {op}", gpu_extra or "gpu"))
            elif on_gpu:
                checks.append(op_check(library, op, partial(with_gpu_op, twins, op)))
            else:
                checks.append(Check(f"{library} {op}", True, None, "needs a GPU to run"))

        if on_gpu and find_spec("cupy"):
            limit = MAX_PRODUCT_ERROR[torch.float32]
            checks.append(_measure("cupy product in fp32", partial(_fp32_error, twins), limit, "float64"))

        if find_spec("nvidia") and find_spec("nvidia.dali"):
            checks.append(
                _measure("dali", partial(_dali_error, device), MAX_DISAGREEMENT, "Pillow, in grey levels")
            )
        else:
            checks.append(_absent("dali", dali_extra(torch.version.cuda)))
        checks.append(_measure("zarr", _store_error, 0, "what was written"))
        for library, use, extra in (
            ("transformers", "hf: models and SAM", "hf"),
            ("onnxruntime", "ONNX models", "onnx"),
            ("pyarrow", "Parquet files", "parquet"),
            ("distributed", "--workers and --scheduler", "dask"),
        ):
            checks.append(
                Check(library, True, None, f"for {use}") if find_spec(library) else _absent(library, extra)
            )
        return Diagnosis(
            all(check.ok is not False for check in checks),
            str(device),
            hardware(device),
            versions(),
            checks,
            driver=driver.version if driver else None,
            cuda=driver.cuda if driver else None,
            extra=gpu_extra,
        )


def _why_no_gpu() -> str:
    if torch.cuda.is_available():
        return "not used, because of --device cpu"
    return "torch sees no GPU" if torch.version.cuda else "this torch was built without CUDA"


def _absent(name: str, extra: str) -> Check:
    return Check(name, False, None, f"pip install '.[{extra}]'")


def _measure(name: str, error: Callable[[], float], limit: float, against: str) -> Check:
    try:
        found = error()
    except Exception as fault:  # reporting it is this command's job
        return Check(name, True, False, first_line(fault))
    return Check(name, True, found <= limit, f"{found:.2g} from {against} (limit {limit:g})")


def _fp32_error(twins: Backend) -> float:
    return tile_error(with_gpu_op(twins, "product"), [(130, 300)], torch.float32, comparator.MAX_NARROW)


def _dali_error(device: torch.device) -> float:
    with tempfile.TemporaryDirectory() as folder:
        files = sorted(write_ears(Path(folder), 4, 4).glob("*/*"))
        decoder = dali_decoder(112, device)
        gap = disagreement(decoder, files)
    if decoder.handed_over:
        raise RuntimeError(f"it failed on {decoder.handed_over} of {len(files)} plain JPEGs")
    return gap


def _store_error() -> float:
    values = np.random.default_rng(0).random((5, 3), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        store = FeatureStore(Path(folder))
        store.prepare_layer("probe", values.shape, "float32", 2)
        store.write("probe", 0, values)
        return float(np.abs(store.read("probe", np.arange(5)) - values).max())
