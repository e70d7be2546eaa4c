"""A GPU op is used only after it has passed its check on that GPU."""

import logging
from collections.abc import Callable
from importlib import import_module
from typing import Any

from earsweep.core.device import is_out_of_memory
from earsweep.core.errors import first_line

log = logging.getLogger(__name__)


def kernel_op(name: str) -> Any:
    """`module.function` of `earsweep_kernels`. Triton, CuPy and Numba are imported only here."""
    module, _, function = name.partition(".")
    return getattr(import_module(f"earsweep_kernels.{module}"), function)


def passes(op: str, twin: str, error: Callable[[], float], limit: float) -> bool:
    """Whether `op` runs and is close enough. If not, a warning says that `twin` runs in its place."""
    try:
        if not (found := error()) <= limit:
            raise ArithmeticError(f"it is off by {found:.2g}")
    except Exception as fault:  # not installed, no C compiler, a driver that is too old
        if is_out_of_memory(fault):
            raise
        log.warning("Using %s in place of %s: %s.", twin, op.rpartition(".")[2], first_line(fault))
        return False
    return True
