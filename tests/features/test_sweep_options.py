import numpy as np
import pytest
import torch

import earsweep
from earsweep.features.capture import NetworkSource
from tests.support import metrics


@pytest.mark.parametrize(("batch", "largest"), [(1, 2), (7, 7), (50, 50)])
def test_a_sweep_runs_in_batches_of_the_given_size(batch, largest, ears, job, device, monkeypatch):
    sizes, feed = [], NetworkSource.feed

    def noted(source, layers, samples, *rest):
        sizes.append(len(samples))
        feed(source, layers, samples, *rest)

    monkeypatch.setattr(NetworkSource, "feed", noted)
    earsweep.sweep(ears, **job | {"device": str(device)}, layers="add", batch=batch)
    assert max(sizes) == largest


def test_bf16_stays_near_fp32_through_cached_blocks_and_derived_layers(ears, job, device, monkeypatch):
    cached, resume = set(), NetworkSource.resume

    def noted(source, block, values, *rest):
        cached.add(values.dtype)
        resume(source, block, values, *rest)

    job |= {"model": "test_resnet", "random_weights": True, "size": 32, "device": str(device)}
    job |= {"layers": "layer1.0.*,layer2.0.*"}
    exact = earsweep.sweep(ears, **job)
    monkeypatch.setattr(NetworkSource, "resume", noted)
    for memory in ("1GB", "2MB"):
        found = earsweep.sweep(ears, **job, precision="bf16", memory=memory, overwrite=True)
        assert 0 < np.abs(metrics(found) - metrics(exact)).max() < 0.03
    assert cached == {torch.bfloat16}
