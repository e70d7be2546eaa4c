"""`fit` without subjects: whiten by the spread among augmented views of each image."""

import torch
from sklearn.covariance import shrunk_covariance
from torch import Tensor
from torch.nn.functional import normalize

from earsweep.core.timing import Stopwatch
from earsweep.encoder.folder import linear
from earsweep.encoder.learned import LearnedProjection, require_variation
from earsweep.encoder.projection import FeatureReader, Fitted
from earsweep.encoder.views import CHANGES, RandomView
from earsweep.encoder.whitening import SampleBasis

POWER = 0.25  # each principal component is divided by this power of its variance; 0.5 would whiten fully
SHRINKAGE = 0.4  # of the covariance among views


def view_whitening(variances: Tensor, spread: Tensor) -> Tensor:
    """Return the [K, K] map from principal components to templates.

    Args:
        variances: The [K] variances of the components.
        spread: The [K, K] second moments of what the views change in them.
    """
    scales = variances.double().clamp(min=0.01 * variances.mean().item()) ** -POWER
    scaled = spread * scales * scales[:, None]
    scaled = scaled / scaled.diagonal().mean().clamp(min=1e-30) + 1e-6 * torch.eye(len(scales))
    values, vectors = torch.linalg.eigh(torch.from_numpy(shrunk_covariance(scaled.numpy(), SHRINKAGE)))
    mapping = scales[:, None] * (vectors * values.rsqrt()) @ vectors.T
    return mapping / mapping.abs().max()


class UnlabelledProjection(LearnedProjection):
    """Pools the same layers, and learns from a sample in which each image is its own class."""

    def fit(self, features: FeatureReader, watch: Stopwatch) -> Fitted:
        graph = features.graph
        with watch.stage("features"):
            rows, sample, _ = self._finished_sample(features)
            mean = sample.mean(0)
            basis = SampleBasis(sample.sub_(mean))
            require_variation(basis, features.samples)
            rank = basis.of_sample.shape[1]
            kept = torch.arange(rank).flip(0)[: self._max_length(len(mean))]  # the largest variance first
            own = dict(zip(rows, normalize(basis.of_sample), strict=True))
            spread = torch.zeros(len(kept), len(kept), dtype=torch.float64)
            for name in CHANGES:
                view = RandomView(name, self._seed)
                for usable, values in features.read(rows, f"Varying the {name}", view):
                    found = basis(features.finish(values) - mean)
                    # The basis spans each image but not its views, which therefore seem shrunk along their
                    # image. That is no change in the ear, so only what is orthogonal to the image counts.
                    along = torch.stack([own[row] for row in usable])
                    changes = (found - along * (found * along).sum(1, keepdim=True))[:, kept].double()
                    spread += changes.T @ changes
        with watch.stage("projection"):
            mapping = torch.zeros(rank, len(kept))
            mapping[kept] = view_whitening(basis.of_sample[:, kept].square().mean(0), spread).float()
            weight = basis.widened(mapping.numpy())
            graph.projection = linear(weight, -(weight @ mean))
        settings = {"views": [*CHANGES], "shrinkage": SHRINKAGE, "power": POWER, "values": len(kept)}
        templates = normalize(basis.of_sample @ mapping)
        return Fitted([], templates, {"projection": settings, "images": len(rows)})
