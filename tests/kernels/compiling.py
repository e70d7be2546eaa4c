import re
import subprocess


def assert_compiles_cleanly(kernel, signature, constants, warps, capability, aligned, folder):
    """Build a cubin with no GPU. `aligned` names the arguments that are multiples of 16; True means all."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    hinted = [
        name for name in (signature if aligned is True else aligned or ()) if signature[name] != "constexpr"
    ]
    hints = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in hinted}
    compiled = triton.compile(
        ASTSource(kernel, signature, constants, hints),
        target=GPUTarget("cuda", capability, 32),
        options={"num_warps": warps},
    )
    assert not re.search(r"(mul|cvt)\.[\w.]*ftz", compiled.asm["ptx"]), "subnormal activations would be lost"
    (cubin := folder / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    found = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    assert (found["STACK"], found["LOCAL"]) == (0, 0), (constants, usage)
    assert found["REG"] * 32 * warps <= 65536 and compiled.metadata.shared <= 99 * 1024, constants
