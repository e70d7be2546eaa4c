"""Write `landmarks/version-N.pt.xz`: a landmark network of the current format. Never replace an old one."""

import lzma
import tempfile
from pathlib import Path

import torch

from earsweep.alignment.landmark_net import VERSION, LandmarkNet

if __name__ == "__main__":
    net = LandmarkNet(3, pretrained=False).requires_grad_(False)
    for weights in net.parameters():
        weights.fill_(0.01 if weights.ndim > 1 else 0.1)  # constant, so that megabytes pack into nothing
    net.heat_maps.head.weight *= torch.tensor([-1, 0, 1]).view(3, 1, 1, 1)
    with tempfile.TemporaryDirectory() as scratch:
        net.save(file := Path(scratch, "model.pt"))
        (folder := Path(__file__).with_name("landmarks")).mkdir(exist_ok=True)
        with lzma.open(folder / f"version-{VERSION}.pt.xz", "xb") as packed:
            packed.write(file.read_bytes())
