"""What a Python program sees of the package."""

import inspect
import re

import pytest

import earsweep
from earsweep.jobs import results
from earsweep.settings import COMMANDS
from tests.support import ROOT, python

pytestmark = pytest.mark.quick

# A comment names the error that mypy must report on its line. No other line may have one.
PROGRAM = """
from pathlib import Path
from typing import assert_type

import earsweep

assert_type(earsweep.sweep("x", model="m", size=112, out="o").rows[0].eer, float)
assert_type(earsweep.sweep(Path("x"), model="m", layers=["a", "b"], dry_run=True), earsweep.Estimate)
assert_type(earsweep.extract("x", model="m", memory="4GB", out=Path("o")), earsweep.ExtractResult)
assert_type(earsweep.fuse("a", "b", with_=["c"], out="o").eer_nested, float | None)
assert_type(earsweep.match("g.npz", "p.npz", fmr=1e-3)[0].candidates[0], earsweep.Candidate)
assert_type(earsweep.evaluate("t.npz").eer, float)
assert_type(earsweep.evaluate(gallery="g.npz", probes="p.npz").cmc, list[float])
earsweep.sweep("x", modle="m", out="o")  # call-overload
earsweep.sweep("x", model="m", size=1.5, out="o")  # call-overload
earsweep.sweep("x", model="m", dry_run=True).out  # attr-defined
earsweep.fit("x", out="o", sise=112)  # call-arg
earsweep.fit("x", out="o", size=1.5)  # arg-type
earsweep.fit("x")  # call-arg
assert_type(earsweep.embed("x", model="m", out="o.npz").precision, str)
"""


def test_mypy_accepts_right_calls_and_rejects_wrong_ones(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    # Without the installed packages, since checking torch takes minutes.
    flags = ("--no-site-packages", "--follow-imports=silent", "--config-file=", "program.py")
    done = python("-m", "mypy", *flags, env={"MYPYPATH": str(ROOT / "engine")}, cwd=tmp_path)
    found = re.findall(r"(?m)^program\.py:(\d+): error: .*\[([\w-]+)\]$", done.stdout)
    lines = enumerate(PROGRAM.splitlines(), 1)
    expected = [(str(number), line.partition("# ")[2]) for number, line in lines if "# " in line]
    assert set(found) == set(expected), done.stdout + done.stderr


def test_every_command_and_result_class_is_exported():
    classes = {
        name: value
        for name, value in inspect.getmembers(results, inspect.isclass)
        if value.__module__.startswith("earsweep.")
    }
    assert {"SweepResult", "Row"} <= classes.keys()
    assert {name: getattr(earsweep, name, None) for name in classes} == classes
    assert {*classes, *COMMANDS, "run", "eer"} <= set(earsweep.__all__) <= vars(earsweep).keys()
