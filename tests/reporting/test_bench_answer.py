from dataclasses import replace

import numpy as np
import pytest

from earsweep import BenchLine
from earsweep.reporting.bench_answer import bench_answer
from earsweep.store.benchmark import compared

pytestmark = pytest.mark.quick

RECORD = {
    "hardware": {"gpu": "H100"},
    "models": {"net": {"is_encoder": False}},
    "min_cosine": 0.9999,
    "against": None,
}


def line(rate, precision="fp32", **more):
    figures = {"spread": 0.01, "repeats": 5, "cosine": 1.0, "bottleneck": "network"} | more
    return BenchLine("net", 224, 64, precision, "pillow", rate, **figures)


def test_the_advice_is_the_fastest_line_that_agrees_with_fp32():
    lines = [line(100.0), line(200.0, "fp16", cosine=0.99995), line(300.0, "bf16", cosine=0.99)]
    (answer,) = bench_answer(lines, RECORD)
    assert "fastest with --size 224 --batch 64 --precision fp16 --decoder pillow, at 200 images/s" in answer
    assert "bf16 reaches 300, but" in answer and "within the noise" not in answer
    assert "only to a cosine of 0.99000" in bench_answer(lines[2:], RECORD)[0]


def test_a_lead_within_the_noise_is_called_that():
    assert (
        "1 other line(s) are within the noise" in bench_answer([line(100.0), line(102.0, "fp16")], RECORD)[0]
    )


def test_the_remedy_follows_the_bottleneck_and_leaves_out_what_was_tried():
    slow = line(100.0, bottleneck="decode", network_images_per_second=900.0)
    (answer,) = bench_answer([slow], RECORD)
    assert "bottleneck is decode: the network alone does 900" in answer and "try --decoder dali" in answer
    assert "try more cores" in bench_answer([slow, replace(slow, decoder="dali")], RECORD)[0]
    assert "try --precision fp16" in bench_answer([line(100.0)], RECORD)[0]


@pytest.mark.parametrize(("jitter", "drift"), [(0.1, 0), (0.03, 0.03), (0.002, 0.01)])
def test_equal_settings_seldom_differ_beyond_the_noise_and_half_the_rate_does(jitter, drift):
    """`jitter` is each repeat's own, and `drift` is shared by a whole run."""
    random = np.random.default_rng(0)

    def run(rate):
        rates = rate * np.exp(random.normal(0, drift) + random.normal(0, jitter, 5))
        return [line(np.median(rates), spread=rates.std(ddof=1) / np.median(rates))]

    def share(rate):
        return np.mean([compared(run(rate), run(100))[0].beyond_noise for _ in range(500)])

    assert share(100) <= 0.1 and share(50) >= 0.95
