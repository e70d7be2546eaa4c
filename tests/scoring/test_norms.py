import numpy as np
import pytest
import torch

from earsweep import EarsweepError
from earsweep.core.norms import NORMS
from earsweep.features.layer import Layer
from earsweep.scoring.cosine import Cosine
from tests.support import plain_scores

pytestmark = pytest.mark.quick

LAYER = Layer("layer", "", (3, 4, 5), 0, 0, 0, 1, True, 0)
ACTIVATIONS = torch.randn(6, *LAYER.shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("norm", NORMS)
def test_each_norm_gives_the_scores_of_its_definition(norm):
    cosine = Cosine.of(LAYER, norm)
    templates = cosine.templates(ACTIVATIONS, LAYER.channel_axis)
    assert templates.shape == (6, cosine.width)
    np.testing.assert_allclose(
        cosine.finish(templates @ templates.T), plain_scores(ACTIVATIONS, norm), atol=1e-6
    )


def test_an_unknown_norm_is_an_error_and_never_a_default():
    with pytest.raises(EarsweepError, match="Unknown norm `rows`"):
        Cosine.of(LAYER, "rows")
    with pytest.raises(EarsweepError, match="Unknown norm `rows`"):
        Cosine(1, 20, "rows").templates(ACTIVATIONS, LAYER.channel_axis)
