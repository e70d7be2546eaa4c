"""Every size and switch that depends on the hardware, each with its reason.

The GPU values come from reasoning and from the simulated GPU's counts. None has been tuned on a real GPU.
"""

from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

T = TypeVar("T")


@dataclass(frozen=True)
class PerDevice(Generic[T]):
    """A value for a CPU and one for a GPU. Call it with a device to get the one that applies."""

    cpu: T
    gpu: T

    def __call__(self, device: torch.device) -> T:
        return self.gpu if device.type == "cuda" else self.cpu


# Memory and precision.
BUDGET_SHARE = PerDevice(0.6, 0.85)  # of free memory: a host is shared, and a GPU's libraries need workspace
WIDE_DTYPE = PerDevice(torch.float32, torch.float16)  # in which wide templates are held
INT8_PRODUCTS = True  # for wide templates on a GPU: by the data sheets, twice as fast as fp16
MIXED_PRECISION = PerDevice(False, True)  # in training: most CPUs are slower in fp16
HAS_TF32 = PerDevice(False, True)
# A CPU's convolutions run in oneDNN, and its matrix products in MKL, which is half as fast on AMD's.
LINEAR_AS_CONVOLUTION = PerDevice(True, False)
OVERLAP = PerDevice(False, True)  # run two stages at once; on a CPU, one stage already uses every core

# Images per forward pass. A CPU is fastest while a batch fits its cache, and a GPU once a batch fills it.
SWEEP_BATCH = PerDevice(32, 256)  # at most; the memory budget may lower it
ENCODER_BATCH = PerDevice(8, 256)
ORIENT_BATCH = PerDevice(16, 128)  # each image comes with its mirror image
VALIDATION_BATCH = PerDevice(64, 256)
SAM_BATCH = PerDevice(1, 32)
LOCATE_BATCH = PerDevice(4, 64)  # whole photographs, or close-ups

# Reading images.
DEFAULT_DECODER = PerDevice("pillow", "dali")  # DALI gains only by decoding on the GPU
# In a sweep or a store of fewer, DALI's rounding can move an EER by over 0.001, and would save only seconds.
MIN_IMAGES_FOR_DALI = 8192
DECODE_BATCH = 256  # images that the stream's stages hand each other; DALI holds them at full size
DECODE_PREFETCH = PerDevice(1, 3)  # batches in DALI at once; on a CPU it would take the network's cores
READER_TASK = 128  # files that a reader takes at once, at most; handing over a task costs about 1 ms
MAX_READERS = 32
PART = PerDevice(256, 4096)  # images that `embed` saves at once, or sends to a worker
# For `embed` to try, fastest first. fp16 and bf16 are equally fast, and fp16 is finer unless it overflows.
FAST_PRECISIONS = PerDevice[tuple[str, ...]]((), ("fp16", "bf16", "tf32"))
CUDA_GRAPHS = PerDevice(False, True)
MIN_IMAGES_FOR_PROCESSES = 8192  # for fewer masks, starting the processes costs more than it saves
MAX_PROCESSES = 8  # for reading masks; each one imports torch
MAX_HOST_BYTES = 8 * 10**9  # of activations on their way to a feature store; a GPU pins most of them
WRITER_THREADS = 4  # for a feature store, so that the network does not wait for the disk

# Scoring.
TILE = PerDevice((4096, 1), (1024, 16))  # a score tile's maximum height, and its width-to-height ratio
# Heights of the full-width strips that fill a GPU's waves. A shorter strip would be memory-bound.
STRIP_HEIGHTS = PerDevice[range | None](None, range(768, 4097, 256))
MASKED_ROWS = PerDevice(256, 2**31)  # a CPU masks slowly, so only small squares along the diagonal
MOMENT_SCORES = PerDevice(2**18, 2**24)  # scores summed at once: within a CPU's cache, or in few launches
TALLY_IN_BATCHES = PerDevice(True, False)  # a CPU counts many tiles together, and a GPU each where it lies
TALLY_CELLS = PerDevice(1, 2**22)  # of the index into the genuine scores; 16 MB stay in a GPU's L2 cache
BAND = 256  # rows of a tile on the diagonal, where taller ones would take too much memory
MAX_DIAGONAL = 2**27  # scores of the tiles on the diagonal, beyond which they are cut into bands
CHECKPOINT_SECONDS = 20  # at least, between two saves of an unfinished row
PART_SECONDS = 60  # of a worker's share of a row, by `ROUGH_RATES`; each share sends all of its counts back
MIN_SORT_PART = 2**20  # scores; a smaller part is not worth a thread
PATCH_ROWS, PATCH_COLUMNS, PATCH_VALUES = 32, 256, 8192  # of a pair list's small products, to fit a cache
SQUARE = 1024  # side of the dense products that cover a pair list where gathering is slower
GATHER_COST = 60  # gathering one value takes as long as this many multiplications
FUSION_SCORES = PerDevice(2**21, 2**26)  # scores fused at once: fits a CPU's cache, or fills a GPU
FUSION_TASKS = PerDevice(64, 1)  # groups of FUSION_SCORES per batch, which a CPU's threads share
# A gallery search. Its tile holds 67 MB of scores on a CPU, and 1 GB on a GPU, for few launches.
MATCH_PROBES = PerDevice(1024, 2048)
MATCH_GALLERY = PerDevice(16384, 131072)
MATCH_HELD = PerDevice(16384, 65536)  # probes that stay on the device while the gallery is read once
# Seconds per network operation, captured value, product operation and score. They weight the progress bar.
ROUGH_RATES = PerDevice((1e-11, 2e-9, 7e-12, 6e-9), (5e-14, 1e-11, 2e-15, 2e-10))

# `bench`: images to run, templates to score, their values, and the dense product's side and repeats.
BENCH_SCALE = PerDevice((256, 4096, 8192, 3072, 3), (2048, 28412, 200704, 8192, 10))
TIMED_PRODUCT = PerDevice(1024, 4096)  # side of the product that `--dry-run` times
