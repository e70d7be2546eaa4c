"""Write an archive of every stored format as this release makes it, from synthetic ears and tiny networks.

python -m tests.formats.make tests/formats/NAME.tar.xz
"""

import contextlib
import sys
import tarfile
import tempfile
from pathlib import Path

import torch

import earsweep
from earsweep.alignment.compact import Compact, CompactNet
from earsweep.data.synthetic import write_ears
from earsweep.features.blueprints import build
from earsweep.features.checkpoint import HALF, save_checkpoint
from earsweep.features.network import Network


def write_ears_and_network(subjects):
    torch.manual_seed(0)
    write_ears(Path("ears"), subjects, 3)
    size = (24, 16)
    blueprint = {
        "library": "vit",
        "options": {"width": 8, "depth": 1, "size": size, "patch": 8, "embedding": 8},
    }
    save_checkpoint(
        Path("start.pt"), Network("tiny", build(blueprint), size, HALF, HALF, blueprint=blueprint)
    )


def write_everything():
    write_ears_and_network(6)
    earsweep.train("ears", arch="start.pt", recipe="paw-vit", epochs=2, out="training")
    job = {"model": "training/model.pt", "layers": "norm,embedding"}
    earsweep.extract("ears", **job, out="store.zarr")
    earsweep.sweep("ears", **job, no_pictures=True, out="run")
    earsweep.fuse("run", out="fusion")
    earsweep.scores("run", out="scores.zarr")
    earsweep.fit("ears", **job, orient="none", out="encoder")
    for suffix in ("npz", "zarr", "parquet", "mat"):
        earsweep.embed("ears", encoder="encoder", out=f"templates.{suffix}")

    net = CompactNet(pretrained=False).requires_grad_(False)
    for weights in net.parameters():
        weights.fill_(0.001)  # constant, so that megabytes pack into nothing
    Compact(net, torch.device("cpu")).save(Path("segmenter.safetensors"))
    earsweep.segment("ears", segmenter="segmenter.safetensors", out="masks")


def wanted(entry):
    entry.uid = entry.gid = entry.mtime = 0
    entry.uname = entry.gname = ""
    return (
        None
        if Path(entry.name).name in ("figures", "tables", "report.html", "pictures.html", "contact-sheet.jpg")
        else entry
    )


def write_archive(path, write):
    with (
        tarfile.open(path, "x:xz") as archive,
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
    ):
        write()
        archive.add(".", filter=wanted)


if __name__ == "__main__":
    write_archive(sys.argv[1], write_everything)
