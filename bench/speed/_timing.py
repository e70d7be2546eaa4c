"""The time of a whole command, with its start and its imports."""

import json
import subprocess
import sys
import time
from typing import Any


def timed(*arguments: object) -> tuple[float, Any]:
    """Run Python with these arguments, and return its seconds and the JSON that it printed."""
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, check=True)
    return time.perf_counter() - start, json.loads(done.stdout)
