"""Time LBP and HOG against scikit-image, and chi-square over all pairs. Prints JSON.

Exits with 1 if a target is missed: on one CPU thread, 3 times scikit-image; on a GPU, 100,000 images/s, and
all pairs of 28,412 images in 10 s.
"""

import argparse
import json
import sys

import numpy as np
import torch
from PIL import Image
from skimage import feature

from earsweep.core.device import hardware
from earsweep.core.timing import best_seconds
from earsweep.data.synthetic import draw_ear
from earsweep.features.handcrafted import hog, lbp
from earsweep.scoring.backend import chi_square_backend


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--images", type=int, help="to compare; default: 28,412 on a GPU, else 2,048")
    args = parser.parse_args()
    device, cpu = torch.device(args.device), torch.device("cpu")
    on_gpu, machine = device.type == "cuda", hardware(device)

    count = args.images or (28_412 if on_gpu else 2048)
    ears = np.stack([draw_ear(subject, 1).resize((224, 224)) for subject in range(min(64, count))])
    greys = [np.asarray(Image.fromarray(ear).convert("L")) for ear in ears]
    pixels = torch.tensor(ears, device=device).repeat(16 if on_gpu else 1, 1, 1, 1)[:count]

    templates = lbp(pixels).flatten(1).repeat(count // len(pixels) + 1, 1)[:count]
    product, out = chi_square_backend(device).product, torch.empty(1024, count, device=device)

    def all_pairs() -> None:
        for top in range(0, count, 1024):
            rows = templates[top : top + 1024]
            product(rows, templates[top:], out[: len(rows), top:], False)

    seconds = best_seconds(all_pairs, device)
    torch.set_num_threads(1)  # as scikit-image has
    rates = {
        "lbp": len(pixels) / best_seconds(lambda: lbp(pixels), device, 5),
        "hog": len(pixels) / best_seconds(lambda: hog(pixels, 2, 1), device, 5),
        # scikit-image's LBP gives the codes alone, without the histograms.
        "skimage_lbp": len(ears)
        / best_seconds(lambda: [feature.local_binary_pattern(g, 8, 1, "nri_uniform") for g in greys], cpu, 3),
        "skimage_hog": len(ears)
        / best_seconds(lambda: [feature.hog(e, 9, (28, 28), (2, 2), channel_axis=2) for e in ears], cpu, 3),
    }
    chi_square = {"images": count, "seconds": seconds, "pairs_per_second": count * (count - 1) / 2 / seconds}
    print(json.dumps({"images_per_second": rates, "chi_square": chi_square, "hardware": machine}))
    if on_gpu:
        sys.exit(min(rates["lbp"], rates["hog"]) < 100_000 or seconds > 10)
    sys.exit(any(rates[name] < 3 * rates[f"skimage_{name}"] for name in ("lbp", "hog")))


if __name__ == "__main__":
    main()
