from itertools import pairwise

import numpy as np
import pytest
import torch

from earsweep.core.norms import NORMS
from earsweep.features.layer import Layer
from earsweep.scoring.backend import choose_backend
from earsweep.scoring.cosine import Cosine, centre
from tests.support import plain_scores

pytestmark = pytest.mark.quick

BACKEND = choose_backend(torch.device("cpu"))


def drawn(seed):
    """Return a layer, its activations, and those with the channels first. One channel is all zero."""
    random = np.random.default_rng(seed)
    plain = torch.tensor(random.normal(1, 1, (6, *random.integers(2, 6, 3))), dtype=torch.float32)
    plain[0, 0] = 0
    axis = [0, 2][seed % 2]
    activations = plain.movedim(1, axis + 1).contiguous()
    return Layer("layer", "", tuple(activations.shape[1:]), axis, 0, 0, 1, True, 0), activations, plain


def written(cosine, layer, activations, columns=None, lengths=None):
    columns = columns or range(cosine.width)
    out = torch.full((len(activations), len(columns)), torch.nan)
    cosine.write_templates(activations, layer.channel_axis, columns, out, BACKEND, lengths)
    return out


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("norm", NORMS)
def test_products_of_any_ranges_of_columns_add_up_to_the_score(norm, seed):
    layer, activations, plain = drawn(seed)
    cosine = Cosine.of(layer, norm)
    cuts = np.unique([0, cosine.width, *np.random.default_rng(seed).integers(cosine.width, size=seed)])
    parts = (written(cosine, layer, activations, range(*ends)) for ends in pairwise(cuts))
    found = cosine.finish(sum(part @ part.T for part in parts))
    np.testing.assert_allclose(found, plain_scores(plain, norm), atol=1e-6)


@pytest.mark.parametrize("norm", NORMS)
def test_centred_templates_give_the_cosine_about_their_mean(norm):
    layer, activations, plain = drawn(0)
    cosine = Cosine.of(layer, norm, centred=True)
    templates = written(cosine, layer, activations)
    centre(templates, templates.mean(0), BACKEND)
    found = cosine.finish(templates @ templates.T)
    np.testing.assert_allclose(found, plain_scores(plain, norm, centred=True), atol=1e-5)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("norm", ["channel", "patch", "whole"])
def test_a_template_and_its_lengths_give_the_activations_back(norm, seed):
    layer, activations, plain = drawn(seed)
    cosine = Cosine.of(layer, norm)
    lengths = torch.empty(len(plain), cosine.count)
    units, sizes, axis = cosine.factors(written(cosine, layer, activations, lengths=lengths), lengths, layer)
    np.testing.assert_allclose((units * sizes).movedim(axis + 1, 1).flatten(2), plain.flatten(2), atol=1e-5)
