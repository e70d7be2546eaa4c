"""Real Dask clusters, on loopback."""

import os
import signal
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil
import pytest
import torch
import zarr

import earsweep
from earsweep.data.synthetic import write_ears
from earsweep.pipeline.cluster import Workers
from tests.support import SMALL_FIT, TinyNet, call, load, metrics

distributed = pytest.importorskip("distributed")


class Fatal(TinyNet):
    """Kills the first worker that scores with it."""

    def __init__(self, note):
        super().__init__()
        self.note, self.home = str(note), os.getpid()

    def forward(self, images):
        if os.getpid() != self.home and len(images) > 3:
            try:
                Path(self.note).touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
            except FileExistsError:
                pass
        return super().forward(images)


class Listening(earsweep.Progress):
    def task(self, description, total):
        if description == "Sweeping":
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            self.hosts = {c.laddr.ip for p in family for c in p.net_connections() if c.status == "LISTEN"}
        return super().task(description, total)


def test_two_local_workers_give_the_same_figures_though_one_is_killed(ears, job, tmp_path):
    one, progress = earsweep.sweep(ears, **job | {"out": tmp_path / "one"}), Listening()
    environment = dict(os.environ)
    two = earsweep.sweep(ears, workers=2, progress=progress, **job | {"model": Fatal(tmp_path / "killed")})
    assert (tmp_path / "killed").exists() and progress.hosts == {"127.0.0.1"}
    assert dict(os.environ) == environment
    np.testing.assert_allclose(metrics(two), metrics(one), atol=1e-4)


@pytest.fixture(scope="module")
def scheduler():
    ports = {
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with (
        patch.dict(os.environ),
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=2, host="127.0.0.1", dashboard_address=None, **ports
        ) as made,
    ):
        yield made.scheduler_address


@pytest.fixture
def parts(monkeypatch):
    """How many parts each job sent to its workers."""
    counts, real = [], Workers.map
    monkeypatch.setattr(Workers, "map", lambda *given: counts.append(len(given[-1])) or real(*given))
    return counts


def test_extract_and_embed_use_an_existing_cluster(scheduler, parts, job, tmp_path, monkeypatch, tune):
    monkeypatch.chdir(tmp_path)
    write_ears(Path("ears"), 30, 9)
    Path("ears/002/0.jpg").write_text("?")
    stores = [
        earsweep.extract("ears", scheduler=on, **job | {"out": f"{n}.zarr"}).out
        for n, on in enumerate((None, scheduler))
    ]
    np.testing.assert_allclose(*(zarr.open_array(store / "layers/add")[:] for store in stores), atol=1e-5)

    tune(PART=96, DECODE_BATCH=96)
    encoder = earsweep.fit("ears", out="e", where=["subject=001", "subject=003"], **SMALL_FIT).out
    one, two = (
        np.load(earsweep.embed("ears", encoder=encoder, scheduler=on, out=f"{n}.npz").out)
        for n, on in enumerate((None, scheduler))
    )
    assert one["paths"].tolist() == two["paths"].tolist() and len(one["paths"]) == 270
    np.testing.assert_allclose(one["templates"], two["templates"], atol=1e-3)
    assert parts == [2, 3]


class Bright(torch.nn.Module):
    def forward(self, images):
        return images[:, :1] - images[:, :1].mean(dim=(2, 3), keepdim=True)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_masks_are_made_on_workers_and_serve_their_sweep(scheduler, parts, own_ears, job, tmp_path):
    torch.jit.trace(Bright(), torch.rand(2, 3, 8, 8)).save(model := tmp_path / "bright.pt")
    (own_ears / "002/0.jpg").write_text("?")
    one, two = (
        earsweep.segment(own_ears, segmenter=model, scheduler=on, out=tmp_path / str(n))
        for n, on in enumerate((None, scheduler))
    )
    assert one.skipped == two.skipped == [("002/0.jpg", "not an image")]
    np.testing.assert_array_equal(load(one.out / "004/3.png"), load(two.out / "004/3.png"))
    spread = earsweep.sweep(own_ears, align="fan", segmenter=model, scheduler=scheduler, **job)
    alone = earsweep.sweep(own_ears, align="fan", masks=one.out, **job | {"out": tmp_path / "alone"})
    np.testing.assert_allclose(metrics(spread), metrics(alone), atol=1e-4)
    assert len(parts) == 3  # `segment`, and the sweep's masks and rows


def test_a_malformed_address_is_named(ears, tmp_path):
    flags = ("--model", "lbp", "--size", 16, "--scheduler", "nonsense://127.0.0.1:1", "--out", tmp_path)
    assert "cannot be reached" in call("sweep", ears, *flags, code=2).stderr
