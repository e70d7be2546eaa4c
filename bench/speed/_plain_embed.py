"""Templates as one would make them without earsweep: timm and a `DataLoader`. It shares no product code."""

import argparse
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader
from torchvision import datasets, transforms


def upright(file: str) -> Image.Image:
    return ImageOps.exif_transpose(Image.open(file)).convert("RGB")


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--batch", type=int, default=32)
    args = parser.parse_args()
    model = timm.create_model(args.model, pretrained=True, num_classes=0).eval()
    config = model.pretrained_cfg
    resize = transforms.Resize(config["input_size"][1:])
    steps = transforms.Compose(
        [resize, transforms.ToTensor(), transforms.Normalize(config["mean"], config["std"])]
    )
    images = datasets.ImageFolder(args.data, steps, loader=upright)
    batches = DataLoader(images, args.batch, num_workers=torch.get_num_threads())
    templates = torch.cat([torch.nn.functional.normalize(model(pixels)) for pixels, _ in batches])
    paths = [Path(file).relative_to(args.data).as_posix() for file, _ in images.samples]
    np.savez(args.out, templates=templates.numpy(), paths=paths)


if __name__ == "__main__":
    main()
