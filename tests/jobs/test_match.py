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


@pytest.mark.parametrize("top", [1, 5])
def test_a_tie_between_subjects_names_neither_however_few_are_listed(top):
    rows = [0] * 20 + [1, 2, 2, 3, 3]
    np.savez("g.npz", templates=np.eye(4)[rows], subjects=["ann"] * 20 + ["bo", "cy", "cy", "", ""])
    np.save("p.npy", [[1, 1, 0, 0], [1, 0.999, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    found = earsweep.match("g.npz", "p.npy", threshold=0.5, top=top)
    assert [(each.decision, each.matched, each.tied, len(each.candidates)) for each in found] == [
        ("unknown", False, True, top),
        ("ann", True, False, top),
        ("cy", True, False, top),
        ("unknown", False, True, top),
    ]


def test_a_member_named_unknown_differs_from_a_stranger_in_every_output():
    np.savez("g.npz", templates=np.eye(3)[:2], subjects=["unknown", "bo"])
    np.save("p.npy", np.eye(3)[[0, 2]])
    command = ("match", "g.npz", "p.npy", "--threshold", 0.5, "--top", 1)
    expected = [("unknown (enrolled)", "True"), ("unknown", "False")]
    printed = json.loads(call(*command, "--json", "--out", "m.csv").stdout)
    for lines in (printed, read_csv("m.csv")):
        assert [(line["decision"], str(line["matched"])) for line in lines] == expected
    assert ["(enrolled)" in line for line in call(*command).stdout.splitlines()[-2:]] == [True, False]


def test_a_threshold_beyond_every_score_is_refused():
    np.savez("g.npz", templates=5 * np.eye(2))
    for threshold in (1.01, 80, -2):
        with pytest.raises(EarsweepError, match="scores are cosines"):
            earsweep.match("g.npz", "g.npz", threshold=threshold)
    np.savez("long.npz", templates=2 * np.eye(2), about=json.dumps({"format": "earsweep templates"}))
    assert earsweep.match("long.npz", "long.npz", threshold=3)[0].matched
