"""Every `run.json` in `benchmarks/` must open in every later release. To add one, run `bench --out`."""

import shutil
from pathlib import Path

import pytest

import earsweep
from tests.support import SMALL_BENCH, read_csv


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parent.glob("benchmarks/*")), ids=lambda path: path.name
)
def test_an_old_benchmark_can_be_reported_and_compared_with(path, own_ears, tmp_path):
    old = shutil.copytree(path, tmp_path / "old")
    earsweep.report(old)
    first = read_csv(old / "tables" / "rates.csv")[0]
    job = {name: first[name] for name in ("model", "size", "batch", "precision", "decoder")}
    (line,) = earsweep.bench(own_ears, against=old, device="cpu", **job, **SMALL_BENCH).lines
    assert line.ratio == pytest.approx(line.images_per_second / float(first["images_per_second"]))
