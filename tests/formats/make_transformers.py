"""Write an archive of an encoder and a checkpoint of a tiny ViT, under the transformers that is installed.

It uses only public names, so that an earlier release can run it too.

python tests/formats/make_transformers.py tests/formats/transformers/NAME.tar.xz
"""

import contextlib
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

import earsweep

KEPT = ("ears", "encoder", "templates.npz", "training/model.pt", "embeddings.npz", "run/run.json")


def write_everything():
    torch.manual_seed(0)
    for number, pixels in enumerate(
        np.random.default_rng(0).integers(256, size=(12, 8, 8, 3), dtype=np.uint8)
    ):
        Path(f"ears/{number // 3}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"ears/{number // 3}/{number}.png")
    small = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.ViTConfig(**small, image_size=8, patch_size=4, initializer_range=0.3)
    transformers.ViTForImageClassification(config).save_pretrained("vit")
    transformers.ViTImageProcessor(size=8, image_mean=[0.5] * 3, image_std=[0.5] * 3).save_pretrained("vit")

    layers = [layer.name for layer in earsweep.layers("hf:vit") if layer.kind != "Linear"][-7:]
    earsweep.fit("ears", model="hf:vit", layers=layers, orient="none", out="encoder")
    earsweep.embed("ears", encoder="encoder", dtype="fp32", out="templates.npz")
    earsweep.train("ears", arch="hf:vit", size=8, epochs=1, out="training")
    earsweep.sweep("ears", model="training/model.pt", layers="embedding", no_pictures=True, out="run")
    earsweep.fit("ears", from_="run", out="copied")
    earsweep.embed("ears", encoder="copied", dtype="fp32", out="embeddings.npz")


def anonymous(entry):
    entry.uid = entry.gid = entry.mtime = 0
    entry.uname = entry.gname = ""
    return entry


if __name__ == "__main__":
    with (
        tarfile.open(sys.argv[1], "x:xz") as archive,
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
    ):
        write_everything()
        for name in KEPT:
            archive.add(name, filter=anonymous)
