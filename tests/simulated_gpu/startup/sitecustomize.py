"""Python runs this at start-up if its folder is on PYTHONPATH: see `simulated_gpu.environment`."""

import os

from tests.simulated_gpu import VARIABLE, simulated_gpu

_for_good = simulated_gpu(*map(int, os.environ[VARIABLE].split(",")))
_for_good.__enter__()
