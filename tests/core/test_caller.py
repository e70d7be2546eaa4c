"""earsweep inside a program that has its own settings."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

import earsweep
from earsweep.core.caller import Override
from tests.support import SMALL_FIT, metrics


def state():
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
    defaults = torch.get_default_dtype(), torch.get_default_device(), np.geterr()
    return *modes, *defaults, torch.get_rng_state().numpy().tobytes()


@contextmanager
def unusual_caller():
    torch.manual_seed(7)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"), torch.inference_mode(), torch.device("meta"), np.errstate(all="raise"):
            before = state()
            yield
            assert state() == before
    finally:
        torch.set_default_dtype(torch.float32)


MODEL = {"model": "test_resnet", "random_weights": True, "size": 32}


def fitted(data, out):
    return earsweep.Encoder(earsweep.fit(data, out=out, **SMALL_FIT).out).embed(sorted(data.glob("*/*")))


@pytest.mark.parametrize(
    "work",
    [
        fitted,
        lambda data, out: earsweep.Encoder(**MODEL).embed(sorted(data.glob("*/*"))),
        lambda data, out: metrics(earsweep.sweep(data, layers="layer2.0", orient="none", out=out, **MODEL)),
        lambda data, out: [layer.learnables for layer in earsweep.layers(**MODEL)],
    ],
    ids=["fit", "Encoder", "sweep", "layers"],
)
def test_a_callers_settings_change_no_result_and_stay_as_they_were(own_ears, tmp_path, work):
    expected = work(own_ears, tmp_path / "plain")
    with unusual_caller():
        found = work(own_ears, tmp_path / "unusual")
    np.testing.assert_array_equal(found, expected)


def test_the_last_user_of_an_override_puts_the_callers_value_back():
    history = ["theirs"]
    override = Override(lambda: history[-1], history.append, lambda _: "ours")
    with override:
        with pytest.raises(KeyError), override:
            raise KeyError
        assert history == ["theirs", "ours"]
    assert history == ["theirs", "ours", "theirs"]
