"""Time masks to fan points for a set and its masks, in one process and in several. Prints JSON."""

import argparse
import json
from pathlib import Path
from unittest.mock import patch

import torch

from earsweep.alignment import outlines
from earsweep.alignment.maps import Maps
from earsweep.core import tuning
from earsweep.core.device import hardware
from earsweep.core.timing import best_seconds
from earsweep.data.reading import read_samples
from earsweep.data.sidecars import find_sidecars
from earsweep_kernels.fan import CANVAS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("masks", type=Path)
    args, cpu = parser.parse_args(), torch.device("cpu")
    samples = read_samples(args.data)
    maps = Maps("segmentation", find_sidecars(samples, args.masks, "mask", [".png"]) or {}, {})
    rates = {}
    for name, least in (("one_process", len(samples) + 1), ("processes", 0)):
        with patch.object(tuning, "MIN_IMAGES_FOR_PROCESSES", least):  # the first round starts them
            seconds = best_seconds(lambda: list(outlines.outlines(samples, maps, (), CANVAS, "top")), cpu, 3)
        rates[name] = len(samples) / seconds
    print(json.dumps({"images_per_second": rates, "hardware": hardware(cpu)}))


if __name__ == "__main__":
    main()
