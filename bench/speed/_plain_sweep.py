"""The sweep as one would write it without earsweep: Pillow, timm hooks, a full product, scikit-learn.

It shares no code with the product. It takes timm's ResNets and the `channel` norm, and prints JSON.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageOps
from sklearn.metrics import auc, roc_curve


def load(file: Path, size: int) -> np.ndarray:
    image = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
    return np.asarray(image.resize((size, size), Image.Resampling.BILINEAR))


def templates(activations: torch.Tensor) -> torch.Tensor:
    channels = activations.flatten(2).double()  # fp32 squares of this network's smallest filters are zero
    unit = (channels / channels.norm(dim=2, keepdim=True)).nan_to_num(0).float()
    return unit.flatten(1) / unit.shape[1] ** 0.5


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--size", type=int, required=True)
    parser.add_argument("--layers", required=True)
    parser.add_argument("--device", required=True)
    parser.add_argument("--random-weights", action="store_true")
    args = parser.parse_args()

    files = sorted(args.data.glob("*/*"))
    subjects = np.unique([file.parent.name for file in files], return_inverse=True)[1]
    pixels = torch.from_numpy(np.stack([load(file, args.size) for file in files]))

    torch.backends.cudnn.conv.fp32_precision = "ieee"  # cuDNN would round to TF32
    torch.manual_seed(0)
    model = timm.create_model(args.model, pretrained=not args.random_weights).eval().to(args.device)
    mean, std = (torch.tensor(model.pretrained_cfg[key], device=args.device) for key in ("mean", "std"))
    captured: dict[str, list[torch.Tensor]] = {name: [] for name in args.layers.split(",")}
    for name, kept in captured.items():
        if name.endswith(".add"):  # the residual sum is what a basic block's last activation takes in
            after = model.get_submodule(name.removesuffix("add") + "act2")
            after.register_forward_pre_hook(lambda _, inputs, kept=kept: kept.append(templates(inputs[0])))
        else:
            module = model.get_submodule(name)
            module.register_forward_hook(lambda _, __, output, kept=kept: kept.append(templates(output)))
    for batch in pixels.split(64):
        model(((batch.to(args.device) / 255 - mean) / std).permute(0, 3, 1, 2))

    a, b = np.triu_indices(len(files), 1)
    genuine = subjects[a] == subjects[b]
    figures = {}
    for name, kept in captured.items():
        matrix = torch.cat(kept)
        fmr, hits, _ = roc_curve(genuine, (matrix @ matrix.T).cpu().numpy()[a, b])
        figures[name] = {"eer": float(np.interp(0, fmr - (1 - hits), fmr)), "auc": float(auc(fmr, hits))}
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
