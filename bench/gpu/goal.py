"""Every layer of ResNet-50 at 224 px over all pairs of 28,412 drawn ears, on random weights. Prints JSON.

The goal is two minutes on one H100, and missing it exits with 1. `stages` says where the time goes; stages
that overlap add up to more. With --plan, nothing runs: it gives the job's counts and a modelled time.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
from _cost_model import modelled

import earsweep
from earsweep.core import tuning
from earsweep.core.memory import parse_bytes
from earsweep.data.synthetic import write_ears
from earsweep.features.capture import DTYPES, TracedNetwork
from earsweep.features.models import load_network

IMAGES, SUBJECTS, DRAWN = 28_412, 164, 2048
GOAL = 120  # seconds


def random_network(name: str) -> torch.nn.Module:
    """timm's own initialisation would leave many layers equal, and those are scored only once."""
    torch.manual_seed(0)
    model = timm.create_model(name, zero_init_last=False)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            torch.nn.init.normal_(module.bias, std=0.1)
            torch.nn.init.uniform_(module.weight, 0.3, 0.8)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plan", action="store_true", help="count and model the job; needs no GPU")
    parser.add_argument("--images", type=int, default=IMAGES)
    parser.add_argument("--model", default="resnet50", help="one of timm's ResNets")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--precision", default="fp16", choices=DTYPES)
    parser.add_argument("--products", default="int8", choices=("int8", "fp16"), help="of wide templates")
    parser.add_argument("--memory", type=parse_bytes)
    args = parser.parse_args()
    tuning.INT8_PRODUCTS = args.products == "int8"
    model, count = random_network(args.model), args.images
    subjects = np.arange(count) * min(SUBJECTS, count // 4) // count
    if args.plan:
        traced = TracedNetwork(load_network(model, args.size, random_weights=True))
        print(json.dumps(modelled(traced, subjects, args.precision, args.memory), indent=1))
        return

    with tempfile.TemporaryDirectory() as scratch:
        drawn = sorted(write_ears(Path(scratch, "drawn"), min(count, DRAWN) // 8, 8).glob("*/*"))
        for number, subject in enumerate(subjects):  # drawing is slow, so the files repeat
            link = Path(scratch, "ears", f"{subject:03d}", f"{number}.jpg")
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(drawn[number % len(drawn)])
        job = {name: getattr(args, name) for name in ("size", "device", "precision", "memory")}
        result = earsweep.sweep(
            Path(scratch, "ears"),
            model=model,
            norms="channel",
            orient="none",
            out=Path(scratch, "run"),
            **job,
        )
        record = json.loads((result.out / "run.json").read_text())
    facts = {key: record[key] for key in ("images", "rows", "passes", "backends", "hardware", "peak_memory")}
    print(json.dumps({"stages": result.seconds, **facts}, indent=1))
    sys.exit(result.seconds["total"] > GOAL)


if __name__ == "__main__":
    main()
