"""Manifests, labels and lists give the same result however they were saved."""

import random
from pathlib import Path

import numpy as np
import pytest

from earsweep import EarsweepError
from earsweep.data.protocols import read_protocol
from earsweep.data.reading import read_samples
from earsweep.data.samples import Samples
from earsweep.pipeline.templates import load_templates

pytestmark = pytest.mark.quick

SUBJECTS = ["ann", "ann", "bo", "bo", "cy"]
PATHS = [f"{subject}/{row}.jpg" for row, subject in enumerate(SUBJECTS)]
PAIRS = [[0, 1], [1, 2], [2, 3], [3, 4]]
TITLES = [
    [],
    ["Ears of 2026"],
    ["Fold 1 2026", ""],
    ["sep={}"],
    ["# made from ann/0.jpg and others", "# path, subject, path_a, path_b"],
    ["Ears by path, subject, side, pose and more"],
]


def saved(seed, header, rows, needs_header=True, separators=",;\t|"):
    """Write a table with a seeded choice of separator, letter case, title and line end."""
    choose = random.Random(seed).choice
    separator, case = choose(separators), choose([str.lower, str.upper, str.title])
    lines = [line.format(separator) for line in TITLES[seed % len(TITLES)]]
    if needs_header or choose([True, False]):
        lines.append(choose(["", "", "# "]) + separator.join(map(case, header)))
    lines += [separator.join(row) for row in rows]
    end = choose(["\n", "\r\n", "\r"])
    Path("file.csv").write_bytes((choose(["", "\ufeff"]) + end.join(lines) + choose(["", end])).encode())
    return Path("file.csv")


def subjects_of(**given):
    return load_templates(np.eye(len(SUBJECTS)), **given).samples.columns["subject"]


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("seed", range(36))
def test_manifests_and_labels_read_the_same(seed):
    file = saved(seed, ["path", "subject"], zip(PATHS, SUBJECTS, strict=True), separators=",;\t| ")
    assert read_samples(file).columns == {"path": PATHS, "subject": SUBJECTS}
    assert subjects_of(labels=file) == SUBJECTS
    file = saved(seed, ["side", "subject"], zip("LRLRL", SUBJECTS, strict=True))
    assert subjects_of(labels=file) == subjects_of(subjects=file) == SUBJECTS


@pytest.mark.parametrize("seed", range(36))
def test_lists_of_subjects_and_of_paths_read_the_same(seed):
    heading = random.Random(seed).choice(["subject", "label", "person_id"])
    assert subjects_of(subjects=saved(seed, [heading], zip(SUBJECTS), needs_header=False)) == SUBJECTS
    assert subjects_of(labels=saved(seed, [heading], zip(SUBJECTS))) == SUBJECTS
    assert subjects_of(labels=saved(seed, ["file"], zip(PATHS), needs_header=False)) == SUBJECTS


@pytest.mark.parametrize("seed", range(36))
def test_pair_lists_read_the_same(seed):
    choose = random.Random(seed).choice
    words = choose([("0", "1"), ("FALSE", "TRUE"), ("Impostor", "Genuine"), ("0E+00", "1E+00")])
    header = choose([["path_a", "path_b", "label"], ["enrol", "test", "same"]])
    samples = Samples(Path("set"), "", {"path": PATHS, "subject": SUBJECTS})

    def pairs(is_right):
        rows = [(PATHS[a], PATHS[b], words[(SUBJECTS[a] == SUBJECTS[b]) == is_right]) for a, b in PAIRS]
        return read_protocol(str(saved(seed, header, rows, False, ",;\t| ")), samples).pairs.tolist()

    assert pairs(True) == PAIRS
    with pytest.raises(EarsweepError, match="an impostor pair"):
        pairs(False)


@pytest.mark.parametrize("lines", [["label", *SUBJECTS[1:]], ["di", *SUBJECTS], ["# a note", *SUBJECTS[1:]]])
def test_a_heading_does_not_make_up_for_a_missing_row_and_a_spare_row_is_no_title(lines):
    Path("s.txt").write_text("\n".join(lines))
    with pytest.raises(EarsweepError, match=r"gives [46] labels"):
        subjects_of(subjects=Path("s.txt"))


def test_a_first_row_that_holds_the_word_subject_is_no_header():
    Path("l.csv").write_text("subject,role\n" + "".join(f"{name},Subject\n" for name in SUBJECTS))
    assert subjects_of(labels=Path("l.csv")) == SUBJECTS
