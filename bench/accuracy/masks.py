"""Measure `segment` against published ear masks, at several margins around the ear, and print JSON.

IMAGES holds photographs and MASKS their masks, under the same names. The largest ear of each is cropped
with each margin, on every side, as a share of the ear's own width and height.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import earsweep
from earsweep.alignment.geometry import ellipse, hull_iou, largest_part, stretch
from earsweep.alignment.mask_files import read_mask


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("masks", type=Path)
    parser.add_argument("--margins", type=float, nargs="+", default=[0.03, 0.14, 0.25])
    parser.add_argument("--every", type=int, default=1, help="take one photograph in so many")
    parser.add_argument("--segmenter")
    args = parser.parse_args()

    figures = {}
    for margin in args.margins:
        with tempfile.TemporaryDirectory() as scratch:
            crops, out, truths = Path(scratch, "crops"), Path(scratch, "masks"), {}
            crops.mkdir()
            for file in sorted(args.images.iterdir())[:: args.every]:
                ear = Image.fromarray(largest_part(read_mask(args.masks / f"{file.stem}.png")[0]))
                if box := ear.getbbox():
                    corners = np.reshape(box, (2, 2))
                    corners = corners + np.outer([-margin, margin], corners[1] - corners[0])
                    box = tuple(np.clip(corners.round(), 0, ear.size).astype(int).ravel().tolist())
                    Image.open(file).crop(box).save(crops / f"{file.stem}.png")
                    truths[f"{file.stem}.png"] = stretch(np.asarray(ear.crop(box)), 112, 112) >= 0.5
            result = earsweep.segment(crops, out=out, segmenter=args.segmenter)
            ours = [hull_iou(stretch(read_mask(out / n)[0], 112, 112) >= 0.5, t) for n, t in truths.items()]
        figures[margin] = {
            "ears": len(ours),
            "hull_iou": np.mean(ours),
            "below_0.7": int(np.less(ours, 0.7).sum()),
            "fallbacks": len(result.fallbacks),
            "ellipse_hull_iou": np.mean([hull_iou(ellipse(), truth) for truth in truths.values()]),
        }
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
