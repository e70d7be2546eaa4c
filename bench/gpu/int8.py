"""What int8 products do to a sweep's figures under every norm, against the CPU's. Prints JSON.

It sweeps on the CPU, on the GPU as by default, and on the GPU with every wide row in int8. Noise is a share
of the scores' standard deviation. Exits with 1 if the default is beyond the limits of `agreement.py`.
"""

import argparse
import json
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
from agreement import distance

import earsweep
from earsweep.allpairs import executor
from earsweep.scoring.quantiser import MAX_NOISE, Quantiser, allowed_noise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, required=True, help="a folder for the three runs")
    parser.add_argument("--model", default="resnet18.a1_in1k")
    parser.add_argument("--size", default="112")
    parser.add_argument("--layers")
    parser.add_argument("--memory", default="4GB")
    job = {name: value for name, value in vars(parser.parse_args()).items() if value}
    data, out = job.pop("data"), job.pop("out")

    def sweep(name: str, device: str) -> Path:
        return earsweep.sweep(data, norms="all", orient="none", device=device, out=out / name, **job).out

    noises: list[float] = []
    allowed: list[float] = []
    measure = Quantiser.int8_noise

    def recorded(quantiser: Quantiser) -> float:
        noises.append(measure(quantiser))
        return noises[-1]

    cpu = sweep("cpu", "cpu")
    job["overwrite"] = True
    default = distance(cpu, sweep("default", "cuda"))
    with (
        patch.object(Quantiser, "int8_noise", recorded),
        patch.object(executor, "allowed_noise", lambda pairs: allowed.append(allowed_noise(pairs)) or np.inf),
    ):
        forced = distance(cpu, sweep("int8", "cuda"))
    noise = {
        "wide_rows": len(noises),
        "median": np.median(noises),
        "largest": max(noises),
        "allowed": allowed[0],
        "rows_allowed": sum(each <= allowed[0] for each in noises),
        "rows_allowed_on_a_large_set": sum(each <= MAX_NOISE for each in noises),
    }
    print(json.dumps({"noise": noise, "default": default, "always_int8": forced}, indent=1))
    sys.exit(bool(default["beyond"]))


if __name__ == "__main__":
    main()
