"""Real processes that are really killed, and writes that the system really refuses."""

import os
import random
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import zarr

import earsweep
from earsweep.features import capture
from earsweep.features.truncated import TruncatedModel
from tests.support import SMALL_FIT, TinyNet, call, environment, metrics, need_weights, python

SETTINGS = {"size": 48, "device": "cpu", "memory": "1MB", "orient": "none"}
# The slow disk keeps the job alive long enough to be killed anywhere, also between write and rename.
SCRIPT = f"""
import os, sys, time, earsweep
from tests.support import TinyNet
rename = os.replace
os.replace = lambda *paths: (time.sleep(0.05), rename(*paths))
getattr(earsweep, sys.argv[1])(sys.argv[2], model=TinyNet(), out=sys.argv[3], **{SETTINGS})
"""


def kill_twice(command, data, out, finished):
    """Each time at a random moment after more work was finished."""
    delays = random.Random(0)
    for _ in range(2):
        before, deadline = len(list(out.glob(finished))), time.monotonic() + 120
        with subprocess.Popen([sys.executable, "-c", SCRIPT, command, data, out], env=environment()) as child:
            while len(list(out.glob(finished))) < before + 2 and child.poll() is None:
                if time.monotonic() > deadline:
                    break
                time.sleep(0.005)
            time.sleep(delays.uniform(0, 0.1))
            os.kill(child.pid, signal.SIGKILL)
        assert child.returncode == -signal.SIGKILL


def test_a_killed_sweep_resumes_to_the_same_figures(ears, tmp_path):
    kill_twice("sweep", ears, tmp_path / "run", "rows/*.npz")
    assert "unfinished" in earsweep.report(tmp_path / "run").read_text()
    resumed, whole = (
        earsweep.sweep(ears, model=TinyNet(), out=tmp_path / n, **SETTINGS) for n in ("run", "whole")
    )
    assert 4 <= resumed.rows_reused < 16
    np.testing.assert_array_equal(metrics(resumed), metrics(whole))


def test_a_killed_extraction_resumes_to_the_same_values(ears, tmp_path):
    kill_twice("extract", ears, tmp_path / "x", "layers/head.3/c.*.0")
    resumed, _ = (
        earsweep.extract(ears, model=TinyNet(), out=tmp_path / n, **SETTINGS) for n in ("x", "whole")
    )
    assert 0 < resumed.images_reused < 60 and not list(resumed.out.rglob("*.partial"))
    for name in resumed.layers:
        np.testing.assert_array_equal(
            *(zarr.open_array(tmp_path / n / "layers" / name)[:] for n in ("x", "whole"))
        )


@pytest.mark.parametrize("command", ["sweep", "extract"])
def test_a_refused_write_exits_with_2_and_the_command_resumes(ears, tmp_path, command):
    job = {"model": "resnet18", "size": 32, "layers": "conv1", "device": "cpu", "out": tmp_path / "out"}
    job["orient"] = "none"
    flags = [f"--{name}={value}" for name, value in job.items()]

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    done = python("-B", "-m", "earsweep", command, ears, *flags, "--random-weights", preexec_fn=limit)
    assert done.returncode == 2 and "the disk is full" in done.stderr and "Traceback" not in done.stderr
    assert getattr(earsweep, command)(ears, random_weights=True, **job).images == 60


def test_ctrl_c_exits_with_130_and_keeps_finished_rows(ears, tmp_path):
    flags = [
        "--model=resnet18",
        "--random-weights",
        "--size=32",
        "--device=cpu",
        "--norms=all",
        "--orient=none",
        f"--out={tmp_path}",
    ]
    command = [sys.executable, "-m", "earsweep", "sweep", ears, *flags]

    def listen():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background shell hands it down as ignored

    with subprocess.Popen(
        command, env=environment(), stderr=subprocess.PIPE, text=True, preexec_fn=listen
    ) as child:
        while not list(tmp_path.glob("rows/*.npz")) and child.poll() is None:
            time.sleep(0.005)
        child.send_signal(signal.SIGINT)
        said = child.communicate()[1]
    assert child.returncode == 130 and "Finished work is kept" in said and "Traceback" not in said
    assert "finished rows are reused" in call("sweep", ears, *flags).stderr


def test_a_read_only_folder_is_named_and_its_work_stays(own_ears):
    with tempfile.TemporaryDirectory() as scratch:
        home, user = Path(scratch), os.geteuid()
        job = {"data": own_ears.rename(home / "ears"), "model": TinyNet(), "out": home / "run", **SETTINGS}
        first = earsweep.sweep(**job)
        for folder in (home, home / "run"):
            folder.chmod(0o555)
        os.seteuid(user or 65534)  # root may write anywhere
        try:
            with pytest.raises(earsweep.EarsweepError, match=r"run.*Permission denied"):
                earsweep.report(first.out)
        finally:
            os.seteuid(user)
            for folder in (home, home / "run"):
                folder.chmod(0o755)
        assert earsweep.sweep(**job).rows_reused == len(first.rows)


def test_running_out_of_gpu_memory_shrinks_the_batch_and_goes_on(ears, job, tmp_path, monkeypatch, caplog):
    encoder = earsweep.fit(ears, out=tmp_path / "e", **SMALL_FIT).out

    def everything(name):
        rows = earsweep.sweep(ears, memory="40MB", **job | {"out": tmp_path / name})
        store = earsweep.extract(ears, **job | {"out": tmp_path / f"{name}.zarr"}).out
        file = earsweep.embed(ears, encoder=encoder, device="cpu", out=tmp_path / f"{name}.npz").out
        return metrics(rows), zarr.open_array(store / "layers/add")[:], np.load(file)["templates"]

    def cramped(self, layers, images, keep):
        if len(images) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory")
        real(self, layers, images, keep)

    def cramped_replay(self, pixels, reduce):
        if len(pixels) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return replay(self, pixels, reduce)

    roomy, real, replay = everything("roomy"), capture.Capture.forward, TruncatedModel.forward
    monkeypatch.setattr(TruncatedModel, "forward", cramped_replay)
    monkeypatch.setattr(capture.Capture, "forward", cramped)
    for ours, theirs in zip(everything("cramped"), roomy, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-3)
    assert "half the budget" in caplog.text and "half the batch" in caplog.text


def test_without_a_network_cached_weights_work_and_missing_ones_give_the_remedy(own_ears, tmp_path):
    need_weights("timm/resnet18.a1_in1k")
    job = (
        "-m",
        "earsweep",
        "extract",
        own_ears,
        "--model=resnet18.a1_in1k",
        "--size=32",
        "--layers=conv1",
        "--out",
    )
    with socket.socket() as dead:  # bound and not listening, so it refuses
        dead.bind(("127.0.0.1", 0))
        cut = {"HF_ENDPOINT": f"http://127.0.0.1:{dead.getsockname()[1]}", "no_proxy": "*", "NO_PROXY": "*"}
        assert python(*job, tmp_path / "a", env=cut).returncode == 0
    done = python(*job, tmp_path / "b", env={"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")})
    assert done.returncode == 2 and "copy a filled Hugging Face cache" in done.stderr
