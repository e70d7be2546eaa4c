"""The loop that one would write without earsweep: a `DataLoader`, timm's transform and the model as it is."""

import copy
import gc
import io
import logging
import time
from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from earsweep.core.batches import split_rows
from earsweep.core.device import synchronize, to_device
from earsweep.core.errors import first_line
from earsweep.core.parallel import can_start_processes
from earsweep.core.precision import fp32_precision
from earsweep.core.size import height_width
from earsweep.data.files import File, read_file
from earsweep.features.capture import DTYPES
from earsweep.features.network import Network

log = logging.getLogger(__name__)

MAX_WORKERS = 16  # each holds two fp32 batches in shared memory


class _Pictures(Dataset[list[Tensor]]):
    """Each file as the input of each network."""

    def __init__(self, files: Sequence[File], networks: Sequence[Network]) -> None:
        from timm.data import create_transform

        stretch = {"crop_pct": 1.0, "crop_mode": "squash", "interpolation": "bilinear"}
        self._files = files
        self._transforms = [
            create_transform((3, *height_width(each.size)), mean=each.mean, std=each.std, **stretch)
            for each in networks
        ]

    def __getitem__(self, row: int) -> list[Tensor]:
        image = Image.open(io.BytesIO(read_file(self._files[row]).data)).convert("RGB")
        return [transform(image) for transform in self._transforms]


def plain_rate(
    networks: Sequence[Network], files: Sequence[File], batch: int, precision: str, device: torch.device
) -> float | None:
    """Return the plain loop's images per second under autocast, once it is warm, or None if it fails."""
    workers = min(torch.get_num_threads(), MAX_WORKERS) if can_start_processes() else 0
    batches = [[*rows] for rows in split_rows(range(len(files)), batch)]
    epoch = batches[:1]
    options: dict = {"multiprocessing_context": "fork", "persistent_workers": True} if workers else {}
    gc.collect()  # a forked worker would fail if it were the one to free a GPU's tensors
    loader = DataLoader(_Pictures(files, networks), batch_sampler=epoch, num_workers=workers, **options)
    half = DTYPES[precision] if DTYPES[precision] != torch.float32 else None

    def run() -> None:
        for inputs in loader:
            for network, module, images in zip(networks, modules, inputs, strict=True):
                output = module(to_device(images, device), **network.arguments)
                if isinstance(output, Tensor):
                    output.cpu()
        synchronize(device)

    try:
        modules = [copy.deepcopy(each.module).to(device) for each in networks]
        with (
            torch.no_grad(),
            fp32_precision("tf32" if precision == "tf32" else "ieee", device),
            torch.autocast(device.type, half, enabled=half is not None),
        ):
            run()
            epoch[:] = batches
            start = time.perf_counter()
            run()
            return len(files) / (time.perf_counter() - start)
    except Exception as error:  # it may lack memory or /dev/shm, or fail on a file that earsweep reads
        log.warning("The plain loop fails with batches of %d (%s).", batch, first_line(error))
        return None
