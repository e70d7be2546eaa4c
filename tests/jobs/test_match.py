import json

import numpy as np
import pytest

import earsweep
from earsweep import EarsweepError
from tests.support import call, read_csv

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_zero_template_is_no_candidate_and_gets_no_decision(caplog):
    np.savez("g.npz", templates=[[0, 0], [1, 0]], subjects=["failed", "ann"])
    np.savez("p.npz", templates=[[0, 0], [-1, 1]], paths=["zero.jpg", "far.jpg"])
    zero, far = earsweep.match("g.npz", "p.npz", threshold=-1, out="m.csv")
    assert zero == earsweep.Match("zero.jpg", None, None, [])
    assert far.decision == "ann" and len(far.candidates) == 1
    assert caplog.text.count("its template is all zero") == 2
    lines = [(line["probe"], line["decision"]) for line in read_csv("m.csv")]
    assert lines == [("zero.jpg", ""), ("far.jpg", "ann")]
    assert "zero.jpg" in call("match", "g.npz", "p.npz").stdout


@pytest.mark.parametrize("subjects", [[7.0, np.nan, 7.0], [b"7 ", b" ", b"7"], ["7", "None", "7"]])
def test_decisions_are_clean_subjects_and_an_unknown_one_is_announced(caplog, subjects):
    np.savez("g.npz", templates=np.eye(3), subjects=subjects, paths=["a.jpg", "b.jpg", "./a.jpg"])
    np.save("p.npy", np.eye(3))
    assert [each.decision for each in earsweep.match("g.npz", "p.npy", threshold=0.5)] == ["7", "b.jpg", "7"]
    assert "1 of 3 entries have no subject" in caplog.text and "a.jpg is the path of 2 rows" in caplog.text


def test_templates_of_one_encoder_with_other_preprocessing_are_refused():
    for name in ("auto", "none"):
        np.savez(name, templates=np.eye(2), encoder="e", about=json.dumps({"orient": name}))
    with pytest.raises(EarsweepError, match=r"--orient auto.*--orient none"):
        earsweep.match("auto.npz", "none.npz")


def test_a_long_result_is_printed_whole():
    np.savez("g.npz", templates=np.eye(3), subjects=["{ann}", "bob", "eve"])
    np.save("p.npy", np.eye(3).repeat(100, 0))
    lines = call("match", "g.npz", "p.npy", "--threshold", 0.5).stdout.splitlines()
    assert len(lines) == 901 and lines[1].split() == ["0", "{ann}", "1.0000", "0"]
