"""Cut windows out of a batch of images, on the device that holds it."""

import torch
from torch import Tensor
from torch.nn import functional


def cut_windows(pixels: Tensor, windows: Tensor, size: int, samples: int = 1) -> Tensor:
    """Cut one window from each of [B, H, W, 3] images, as [B, size, size, 3] fp32. Borders are repeated.

    Args:
        pixels: The images.
        windows: [B, 4] centre x and y, width and height, as fractions of the image.
        size: The side of the result.
        samples: A result's pixel is the mean of `samples` x `samples` points, against aliasing.
    """
    steps = (torch.arange(size * samples, device=pixels.device) + 0.5) / (size * samples) - 0.5
    x, y = (windows[:, :2, None] + windows[:, 2:, None] * steps).unbind(1)
    grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), 3) * 2 - 1
    images = pixels.permute(0, 3, 1, 2).float()
    cut = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return functional.avg_pool2d(cut, samples).permute(0, 2, 3, 1)
