"""A simulated GPU that holds real values, so that whole commands run with `--device cuda` on a CPU.

It shows wrong figures, device mixes, races between streams and running out of memory, and it counts host
waits, launches and copies. It says nothing about speed.
"""

import os
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

from tests.simulated_gpu import cuda_api, libraries
from tests.simulated_gpu.machine import GPU, Fault
from tests.simulated_gpu.mode import SimulatedMode

__all__ = ["GPU", "Fault", "environment", "simulated_gpu"]

VARIABLE = "EARSWEEP_SIMULATED_GPU"  # "bytes,devices", for the processes that this one starts
DEFAULT_MEMORY = 4 * 10**9


def environment(memory=DEFAULT_MEMORY, devices=1):
    """The variables under which a new Python process starts with the simulated GPU."""
    here = Path(__file__).resolve().parent
    roots = [here / "startup", here.parent.parent, *filter(None, [os.environ.get("PYTHONPATH")])]
    return {VARIABLE: f"{memory},{devices}", "PYTHONPATH": os.pathsep.join(map(str, roots))}


@contextmanager
def simulated_gpu(memory=DEFAULT_MEMORY, devices=1):
    """Yields the GPU, with fresh counts and `memory` free bytes on each device. Blocks may nest."""
    with ExitStack() as stack:
        if not GPU.active:
            start = threading.Thread._bootstrap_inner

            def start_in_mode(thread):  # a function mode holds for one thread only
                with SimulatedMode():
                    start(thread)

            stack.enter_context(patch.object(threading.Thread, "_bootstrap_inner", start_in_mode))
            for stand_in in (*cuda_api.stand_ins(), *libraries.stand_ins()):
                stack.enter_context(stand_in)
            stack.enter_context(SimulatedMode())
        stack.enter_context(GPU.switched_on(memory, devices))
        yield GPU
