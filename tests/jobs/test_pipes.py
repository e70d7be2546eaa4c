"""Opening a named pipe waits for a writer for ever, so no command may try."""

import os
import signal

import numpy as np
import pytest

from earsweep.store.templates import TemplateFile, write_templates
from tests.support import call

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def _a_hang_fails(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("the command hangs"))
    signal.alarm(300)
    yield
    signal.alarm(0)
    signal.signal(signal.SIGALRM, before)


@pytest.mark.parametrize(
    ("pipe", "command"),
    [
        ("p.npz", "match t.zarr p.npz"),
        ("p.mat", "match p.mat t.zarr"),
        ("p.npy", "sweep p.npy --dry-run"),
        ("p.csv", "sweep t.zarr --labels p.csv --dry-run"),
        ("p.txt", "evaluate --genuine p.txt --impostor p.txt"),
        ("p.pt", "layers p.pt"),
        ("p.pth", "layers resnet18 --weights p.pth"),
        ("p.pt", "export p.pt --out e.onnx"),
        ("p.yaml", "run p.yaml"),
        ("t.zarr/templates/c/0/0", "match t.zarr t.zarr"),
        ("run/run.json", "report run"),
        ("encoder/encoder.json", "export encoder --out e.onnx"),
    ],
)
def test_a_named_pipe_is_refused(tmp_path, pipe, command):
    write_templates(tmp_path / "t.zarr", TemplateFile(np.eye(3), [*"abc"], [*"aab"]))
    (tmp_path / pipe).parent.mkdir(exist_ok=True)
    (tmp_path / pipe).unlink(missing_ok=True)
    os.mkfifo(pipe)
    assert f"{pipe}: is not a regular file" in call(*command.split(), code=2).stderr
