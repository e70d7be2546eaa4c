"""SIFT scores: consistent matches over the smaller count of keypoints. They are computed on the CPU."""

from dataclasses import dataclass, replace
from math import radians

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from earsweep.core.ops import choose_op
from earsweep.features.handcrafted import KEYPOINT
from earsweep.scoring.backend import Backend, choose_backend
from earsweep_kernels.threads import in_threads

MAX_PAIRS = 1_000_000  # above this, a run scores its trial list only
_PAIRS_PER_TASK = 512


def _keypoints(templates: Tensor) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Unpack each image's keypoint coordinates, descriptors, and squared descriptor lengths."""
    slots = templates[:, : templates.shape[1] // KEYPOINT * KEYPOINT].cpu().numpy()
    found = (image[: int(image[:, 0].sum())] for image in (row.reshape(-1, KEYPOINT) for row in slots))
    return [(image[:, 1:3].copy(), image[:, 3:], np.square(image[:, 3:]).sum(1)) for image in found]


@dataclass(frozen=True)
class Matcher:
    """Scores SIFT templates by the matches that pass the ratio test and agree in angle and length."""

    ratio: float
    angle: float  # degrees
    length: float  # share of the side

    def backend(self, device: torch.device) -> Backend:
        backend = replace(choose_backend(device), dtype=torch.float32, terms=None)
        return replace(backend, product=self.sift_opencv, pairwise=self.pairwise)

    def pairwise(self, a: Tensor, b: Tensor, pairs: np.ndarray) -> Tensor:
        """Score a[pairs[:, 0]] against b[pairs[:, 1]], as a [K] tensor."""
        count_matches = choose_op("matches", a.device)
        ours = _keypoints(a)
        theirs = ours if a is b else _keypoints(b)
        scores = np.zeros(len(pairs), np.float32)

        def score(start: int) -> None:
            for number, (row, column) in enumerate(pairs[start : start + _PAIRS_PER_TASK].tolist(), start):
                (here, left, own), (there, right, other) = ours[row], theirs[column]
                if fewer := min(len(here), len(there)):
                    gaps = own[:, None] + other - 2 * (left @ right.T)  # whole numbers, so exact
                    matches = count_matches(gaps, here, there, self.ratio, radians(self.angle), self.length)
                    scores[number] = matches / fewer

        with threadpool_limits(1, "blas"):
            in_threads(score, range(0, len(pairs), _PAIRS_PER_TASK))
        return torch.from_numpy(scores).to(a.device)

    def sift_opencv(self, a: Tensor, b: Tensor, out: Tensor, add: bool) -> None:
        """Stand in for the backend's product. A block against itself is scored above the diagonal only."""
        wanted = np.ones(out.shape, bool)
        pairs = np.argwhere(np.triu(wanted, 1) if a.data_ptr() == b.data_ptr() else wanted)
        out.zero_()[tuple(torch.as_tensor(pairs.T, device=out.device))] = self.pairwise(a, b, pairs)
