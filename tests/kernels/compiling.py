"""Compiles what a launch would, for a chosen card, with no GPU. Triton's own binder reads the arguments."""

import re
import subprocess
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from tempfile import NamedTemporaryFile
from unittest.mock import patch

import earsweep_kernels

SHARED_BYTES = {75: 64 * 1024, 80: 163 * 1024, 90: 227 * 1024}  # per program, on a T4, an A100 and an H100
REGISTERS = 65536  # per program, on all of them


def jit_functions():
    """Every Triton function of the package, by `module.function`."""
    from triton.runtime.jit import JITFunction

    names = [module.name for module in iter_modules(earsweep_kernels.__path__)]
    return {
        f"{module}.{name}": value
        for module in names
        if module.endswith("_triton")
        for name, value in vars(import_module(f"earsweep_kernels.{module}")).items()
        if isinstance(value, JITFunction)
    }


@cache
def _backend(capability):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend

    return make_backend(GPUTarget("cuda", capability, 32))


@cache
def _binder(function):
    from triton.runtime.jit import create_function_from_signature

    return create_function_from_signature(function.signature, function.params, _backend(90))  # as any card's


@dataclass(frozen=True)
class Launch:
    """All that Triton compiles a kernel for. Equal launches share their machine code."""

    kernel: object
    specialisation: tuple  # of each argument: its type, and its constant value or its divisibility
    options: tuple  # such as ("num_warps", 4)

    @classmethod
    def of(cls, kernel, *args, **kwargs):
        _, specialisation, options = _binder(kernel)(*args, **kwargs)
        return cls(kernel, tuple(specialisation), tuple(options.items()))

    def compile(self, capability):
        """Take the steps of `JITFunction.run` between its binder and the launch."""
        import triton
        from triton.compiler import ASTSource

        kernel, backend, given = self.kernel, _backend(capability), dict(self.options)
        values = {name: value for name, (_, value) in zip(kernel.arg_names, self.specialisation, strict=True)}
        options, *source = kernel._pack_args(backend, given, values, list(self.specialisation), given)
        return triton.compile(ASTSource(kernel, *source), target=backend.target, options=vars(options))


def launches_of(op, *args):
    """Call an op on CPU tensors, and return its distinct launches. None of them runs."""
    from triton.runtime.jit import JITFunction

    found = []

    def record(kernel, *args, grid, warmup, **kwargs):
        found.append(Launch.of(kernel, *args, **kwargs))

    with patch.object(JITFunction, "run", record):
        op(*args)
    return list(dict.fromkeys(found))


def access_bytes(compiled, instruction):
    """The bytes per thread of each `ld` or `st` of global memory."""
    found = re.findall(rf"\b{instruction}\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", compiled.asm["ptx"])
    return [int(count or 1) * int(bits) // 8 for count, bits in found]


def assert_compiles_cleanly(launch, capability):
    """Compile a launch, check that it fits the card with no spill, and return the compiled kernel."""
    import triton

    compiled = launch.compile(capability)
    assert not re.search(r"(mul|cvt)\.[\w.]*ftz", compiled.asm["ptx"]), "subnormal activations would be lost"
    with NamedTemporaryFile(suffix=".cubin", buffering=0) as cubin:
        cubin.write(compiled.asm["cubin"])
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    found = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL|SHARED):(\d+)", usage)}
    assert (found["STACK"], found["LOCAL"]) == (0, 0), f"{launch} spills: {usage}"
    assert found["REG"] * 32 * compiled.metadata.num_warps <= REGISTERS, launch
    assert compiled.metadata.shared + found["SHARED"] <= SHARED_BYTES[capability], launch
    return compiled
