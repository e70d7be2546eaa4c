"""Time the batched fan warp against a loop of 32 `cv2.warpAffine` calls per image, and print JSON.

On a GPU it also times the Triton kernel against its kornia twin, and exits with 1 if a target is missed.
"""

import argparse
import json
import sys

import cv2
import numpy as np
import torch

from earsweep.alignment.geometry import ellipse, fan
from earsweep.core.device import hardware
from earsweep.core.timing import best_seconds
from earsweep_kernels.fan import fan_kornia

UPPER = np.triu(np.ones((28, 28), bool))[..., None]
CORNERS = np.array([[0, 0], [27, 0], [27, 27], [0, 27]], np.float32)


def opencv_canvas(image: np.ndarray, points: np.ndarray) -> np.ndarray:
    """One affine warp per triangle. It shares no code with the product."""
    canvas = np.empty((112, 112, 3), np.uint8)
    for patch in range(16):
        quadrilateral = points[[0, *(1 + (patch + step) % 16 for step in range(3))]]
        upper, lower = (
            cv2.warpAffine(
                image,
                cv2.getAffineTransform(CORNERS[triangle], quadrilateral[triangle]),
                (28, 28),
                flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
                borderMode=cv2.BORDER_REPLICATE,
            )
            for triangle in ([0, 1, 2], [0, 2, 3])
        )
        top, left = patch // 4 * 28, patch % 4 * 28
        canvas[top : top + 28, left : left + 28] = np.where(UPPER, upper, lower)
    return canvas


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--images", type=int, help="default: 8,192 on a GPU, else 512")
    args = parser.parse_args()
    device, cpu = torch.device(args.device), torch.device("cpu")

    count = args.images or (8192 if device.type == "cuda" else 512)
    images = torch.randint(256, (count, 112, 112, 3), dtype=torch.uint8)
    fans = torch.tensor(fan(ellipse())) * 0.9 + 5 + torch.randn(count, 17, 2)
    few = list(zip(images[:512].numpy(), fans[:512].numpy(), strict=True))
    images, fans = images.to(device), fans.to(device)
    rates = {
        "opencv_loop": len(few) / best_seconds(lambda: [opencv_canvas(*pair) for pair in few], cpu, 5),
        "kornia": count / best_seconds(lambda: fan_kornia(images, fans), device, 5),
    }
    if device.type == "cuda":
        from earsweep_kernels.fan_triton import fan_triton

        rates["triton"] = count / best_seconds(lambda: fan_triton(images, fans), device, 5)
    print(json.dumps({"canvases_per_second": rates, "hardware": hardware(device), "opencv": cv2.__version__}))
    sys.exit("triton" in rates and rates["triton"] < max(200_000, 3 * rates["kornia"]))


if __name__ == "__main__":
    main()
