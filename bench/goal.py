"""Every layer of ResNet-50 at 224 px over all pairs of 28,412 drawn ears, on random weights. Prints JSON.

The goal is two minutes on one H100. `stages` says where the time goes; stages that overlap add up to more.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import timm
import torch

import earsweep
from earsweep.data.synthetic import write_ears

IMAGES, SUBJECTS, DRAWN = 28_412, 164, 2048


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=IMAGES)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--precision", default="fp16")
    job = vars(parser.parse_args())
    count = job.pop("images")
    torch.manual_seed(0)
    model = timm.create_model(
        "resnet50", zero_init_last=False
    )  # or many layers would be equal, and scored once
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            torch.nn.init.normal_(module.bias, std=0.1)
            torch.nn.init.uniform_(module.weight, 0.3, 0.8)

    with tempfile.TemporaryDirectory() as scratch:
        drawn = sorted(write_ears(Path(scratch, "drawn"), min(count, DRAWN) // 8, 8).glob("*/*"))
        for number in range(count):  # drawing is slow, so the files repeat
            link = Path(scratch, "ears", str(number * min(SUBJECTS, count // 4) // count), f"{number}.jpg")
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(drawn[number % len(drawn)])
        result = earsweep.sweep(
            Path(scratch, "ears"), model=model, norms="channel", out=Path(scratch, "run"), **job
        )
        record = json.loads((result.out / "run.json").read_text())
    facts = {key: record[key] for key in ("images", "rows", "passes", "backends", "hardware", "peak_memory")}
    print(json.dumps({"stages": result.seconds, **facts}, indent=1))
    sys.exit(result.seconds["total"] > 120)


if __name__ == "__main__":
    main()
