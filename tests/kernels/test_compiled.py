"""The machine code of every Triton kernel, for each card. To add a kernel, add its launcher to `CALLS`."""

from itertools import product, starmap

import pytest
import torch

from earsweep.core.ops import load_kernel
from earsweep_kernels.tally import Marks
from tests.kernels.compiling import (
    SHARED_BYTES,
    Launch,
    access_bytes,
    assert_compiles_cleanly,
    jit_functions,
    launches_of,
)

triton = pytest.importorskip("triton")

every_card = pytest.mark.parametrize("capability", SHARED_BYTES)


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype)


def pack_call(count, length, interleaved, source=torch.float16, out=torch.float16):
    slices = (
        empty(2, length, count, dtype=source).mT if interleaved else empty(2, count, length, dtype=source)
    )
    return slices, empty(2, count * length, dtype=out), empty(2, count)


def pack_calls():
    """Each blocking, whole and ragged. The types take turns, since all combinations would take minutes."""
    for power, interleaved, ragged in product((0, 3, *range(6, 16)), (False, True), (0, 1)):
        source = torch.float16 if power % 2 == ragged else torch.float32
        yield pack_call(64 - ragged, 2**power - ragged or 1, interleaved, source)
    yield pack_call(1, 2**16, False)  # the `whole` norm
    # The largest blocks. They are transposed in shared memory, where fp32 templates fill a T4's.
    yield pack_call(64, 1024, True, torch.float16, torch.float32)
    yield pack_call(64, 2048, True, torch.float32, torch.float32)


def tally_call(size):
    marks = Marks.of(torch.arange(size).float(), 64)
    return empty(size), marks, empty(2 * size + 1, dtype=torch.int64), empty(2, dtype=torch.float64)


def cells_call(size):
    side = max(size, 3)  # of the smallest image
    return empty(2, side, side, 3, dtype=torch.uint8), torch.ones(size, side)


def fan_call(size):
    return empty(2, size, size, 3, dtype=torch.uint8), empty(2, 17, 2)


def chi_square_call(size):
    return empty(size, size), empty(size, size), empty(size, size), True


def quantise_call(size, dtype):
    codes = empty(2, -(-size // 16) * 16, dtype=dtype)
    return empty(2, size, dtype=torch.float16), empty(size), codes, empty(2, 2)


def rescale_call(size, dtype, add):
    return empty(size, size, dtype=dtype), empty(size, 2), empty(size, 2), empty(size, size), add


SIZES = 32, 33, 1  # Triton compiles apart for a multiple of 16, any other number, and 1
CALLS = {  # a launcher, and the arguments of some calls
    "pack_triton.pack_triton": pack_calls,
    "quantise_triton.quantise_triton": lambda: starmap(
        quantise_call, product((32, 40), (torch.int8, torch.float16))
    ),
    "quantise_triton.rescale_triton": lambda: starmap(
        rescale_call, product(SIZES, (torch.int32, torch.float32), (False, True))
    ),
    "tally_triton.tally_triton": lambda: map(tally_call, SIZES),
    "fan_triton.fan_triton": lambda: map(fan_call, SIZES),
    "cells_triton.lbp_triton": lambda: map(cells_call, SIZES),
    "cells_triton.hog_triton": lambda: map(cells_call, SIZES),
    "chi_square_triton.chi_square_triton": lambda: map(chi_square_call, SIZES),
}


def launches(launcher, *calls):
    op = load_kernel(launcher)
    return [launch for call in calls or CALLS[launcher]() for launch in launches_of(op, *call)]


def annotated_with_a_type(function):
    """The arguments whose annotation, such as `int` or `tl.int64`, overrides what a launch would find."""
    return [parameter.name for parameter in function.params if parameter.annotation_type]


@pytest.mark.quick
def test_no_kernel_has_an_annotation_that_defeats_specialisation():
    found = {name: annotated_with_a_type(function) for name, function in jit_functions().items()}
    assert "pack_triton._pack_kernel" in found
    assert {name: arguments for name, arguments in found.items() if arguments} == {}


@pytest.mark.quick
def test_triton_specialises_a_one_only_without_an_annotation():
    @triton.jit
    def kernel(annotated: int, plain):
        pass

    assert [kind for kind, _ in Launch.of(kernel, 1, 1).specialisation] == ["i32", "constexpr"]
    assert annotated_with_a_type(kernel) == ["annotated"]


@pytest.mark.quick
def test_the_calls_launch_every_kernel():
    kernels = {function for name, function in jit_functions().items() if name.endswith("_kernel")}
    assert {launch.kernel for launcher in CALLS for launch in launches(launcher)} == kernels


@every_card
@pytest.mark.parametrize("launcher", CALLS)
def test_kernels_fit_the_cards_registers_and_shared_memory(launcher, capability):
    for launch in dict.fromkeys(launches(launcher)):
        assert_compiles_cleanly(launch, capability)


@every_card
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("length", "source"), [(28 * 28, torch.float16), (2048, torch.float32), (224 * 224, torch.float16)]
)
def test_pack_reads_and_writes_16_bytes_at_once(length, source, interleaved, capability):
    slices, out, _ = pack_call(64, length, interleaved, source)
    (launch,) = launches("pack_triton.pack_triton", (slices, out))
    compiled = launch.compile(capability)
    assert set(access_bytes(compiled, "ld")) == set(access_bytes(compiled, "st")) == {16}


@every_card
def test_chi_square_writes_16_bytes_at_once(capability):
    (launch,) = launches("chi_square_triton.chi_square_triton", chi_square_call(32))
    assert set(access_bytes(launch.compile(capability), "st")) == {16}


@every_card
@pytest.mark.parametrize("dtype", [torch.int8, torch.float16])
def test_quantising_reads_and_writes_16_bytes_at_once(dtype, capability):
    (launch,) = launches("quantise_triton.quantise_triton", quantise_call(131072, dtype))
    compiled = launch.compile(capability)
    assert set(access_bytes(compiled, "ld")) == {16}
    assert [size for size in access_bytes(compiled, "st") if size != 16] == [4, 4]  # the row's two factors
