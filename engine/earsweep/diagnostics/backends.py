"""Check each back end against a reference, on this hardware."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from earsweep.core.device import hardware, has_int8, is_gpu, missing_code
from earsweep.core.driver import Driver, advice, dali_extra
from earsweep.core.errors import first_line
from earsweep.core.ops import OPS, library_of, load_kernel, op_error
from earsweep.data.reading import read_samples
from earsweep.data.synthetic import write_ears
from earsweep.diagnostics.check import Check
from earsweep.imaging.stream import MAX_DISAGREEMENT, Stream, dali_decoder, disagreement
from earsweep.scoring.comparator import MAX_NARROW
from earsweep.store.features import FeatureStore
from earsweep_kernels.product import INT8_BLOCK, MAX_PRODUCT_ERROR, tile_error

LONG_SUM = 800_000  # values, about the largest layer of ResNet-50
MAX_DALI_ERROR = 1.0  # grey levels; a sound GPU decoder rounds otherwise than libjpeg, but by less
OPTIONAL = (  # library, use, extra
    ("transformers", "hf: models and SAM", "hf"),
    ("onnxruntime", "ONNX models", "onnx"),
    ("distributed", "--workers and --scheduler", "dask"),
)


def check_backends(device: torch.device, driver: Driver | None, extra: str) -> Iterator[Check]:
    """Yield a check of each back end. `extra` is the pip extra to recommend for a missing GPU library."""
    yield Check("cuda", is_gpu(device), None, str(hardware(device).get("gpu") or _why_no_gpu()))
    yield Check("driver", driver is not None, None, advice(driver, torch.version.cuda))
    yield from _op_checks(device, extra)
    if find_spec("nvidia") and find_spec("nvidia.dali"):
        against = f"Pillow's pixels; `auto` takes DALI up to {MAX_DISAGREEMENT}"
        yield _measure("dali", partial(_dali_error, device), MAX_DALI_ERROR, against)
    else:
        yield _absent("dali", dali_extra(torch.version.cuda))
    yield _measure("zarr", _store_error, 0, "what was written")
    for library, use, name in OPTIONAL:
        yield Check(library, True, None, f"for {use}") if find_spec(library) else _absent(library, name)


def _op_checks(device: torch.device, extra: str) -> Iterator[Check]:
    """Run the check of every op's form for this device, and say which GPU forms are installed."""

    def measured(name: str, form: str) -> Check:
        options = {"values": LONG_SUM} if name == "product" else {}
        against = f"float64 at {LONG_SUM:,} values" if options else "its twin"
        error = partial(op_error, name, form, device, **options)
        return _measure(f"{library_of(form)} {name}", error, OPS[name].limit, against)

    if is_gpu(device):  # the fallback has its own rounding
        yield measured("product", str(OPS["product"].twin))
    for name, op in OPS.items():
        if op.check and op.cpu and not is_gpu(device):
            yield measured(name, op.cpu)
        if op.gpu and not find_spec(library := library_of(op.gpu)):
            yield _absent(f"{library} {name}", extra)
        elif op.gpu and is_gpu(device):
            yield measured(name, op.gpu)
        elif op.gpu:
            yield Check(f"{library} {name}", True, None, "needs a GPU to run")
    if is_gpu(device) and find_spec("cupy"):
        fp32 = partial(_tile_error, device, torch.float32, MAX_NARROW)
        yield _measure("cupy product in fp32", fp32, MAX_PRODUCT_ERROR[torch.float32], "float64")
        if has_int8(device):
            int8 = partial(_tile_error, device, torch.int8, INT8_BLOCK)
            yield _measure("cupy product in int8", int8, MAX_PRODUCT_ERROR[torch.int8], "the CPU's integers")


def _why_no_gpu() -> str:
    if torch.cuda.is_available():
        return missing_code(0) or "not used, because of --device cpu"
    return "torch sees no GPU" if torch.version.cuda else "this torch was built without CUDA"


def _absent(name: str, extra: str) -> Check:
    return Check(name, False, None, f"pip install '.[{extra}]'")


def _measure(name: str, error: Callable[[], float], limit: float, against: str) -> Check:
    """Run one check. It passes if `error()` is within `limit`; `against` names the reference."""
    try:
        found = error()
    except Exception as fault:  # reporting it is the check's purpose
        return Check(name, True, False, first_line(fault))
    return Check(name, True, found <= limit, f"{found:.2g} from {against} (limit {limit:g})")


def _tile_error(device: torch.device, dtype: torch.dtype, values: int) -> float:
    return tile_error(load_kernel(str(OPS["product"].gpu)), device, [(130, 300)], dtype, values)


def _dali_error(device: torch.device) -> float:
    with tempfile.TemporaryDirectory() as folder:
        samples = read_samples(write_ears(Path(folder), 4, 4))
        decoder = dali_decoder(device, len(samples))
        gap = disagreement(stream := Stream(decoder, len(samples)), samples, 112)
    if failed := decoder.pillow_fallbacks + stream.converted:
        raise RuntimeError(f"it failed on {failed} of {len(samples)} plain JPEGs")
    return gap


def _store_error() -> float:
    values = np.random.default_rng(0).random((5, 3), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        store = FeatureStore(Path(folder))
        store.prepare_layer("probe", values.shape, "float32", 2)
        store.write("probe", 0, values)
        return float(np.abs(store.read("probe", np.arange(5)) - values).max())
