"""Placeholders for unknown, and values that are spelled in several ways."""

from pathlib import Path

import numpy as np
import pytest

import earsweep
from earsweep import EarsweepError
from earsweep.data.labels import plain_values
from earsweep.data.reading import read_data, read_samples
from earsweep.pipeline.templates import load_templates
from earsweep.settings.shared import DataSettings
from earsweep.store.atomic import write_csv
from earsweep.store.templates import read_templates

pytestmark = pytest.mark.quick

VALUES = np.random.default_rng(0).normal(size=(6, 8))


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def manifest(**columns):
    paths = [f"{row}.png" for row in range(len(columns["subject"]))]
    write_csv(Path("m.csv"), ["path", *columns], zip(paths, *columns.values(), strict=True))
    return Path("m.csv")


def folders(subjects):
    paths = [f"{subject}/{row}.png" for row, subject in enumerate(subjects)]
    for path in paths:
        Path("set", path).parent.mkdir(parents=True, exist_ok=True)
        Path("set", path).touch()
    return paths


def read(source, subjects):
    values = VALUES[: len(subjects)]
    if source == "manifest":
        return read_samples(manifest(subject=subjects))
    if source == "labels":
        return load_templates(values, labels=manifest(subject=subjects)).samples
    if source == "array":
        return load_templates(values, subjects=np.array(subjects)).samples
    if source == "list":
        Path("s.txt").write_text("\n".join(subjects))
        return load_templates(values, subjects=Path("s.txt")).samples
    if source == "folders":
        folders(subjects)
        return read_samples(Path("set"), labelled=None)
    np.savez("t.npz", templates=values, **{source: folders(subjects) if source == "paths" else subjects})
    return load_templates(Path("t.npz")).samples


TABLES = ["manifest", "labels", "array", "list", "subjects"]
SOURCES = [*TABLES, "folders", "paths"]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("word", ["-1", "-1.0", "-1.000e+00", "Unknown", "NaN", "None", "NA", "null", "?"])
def test_a_placeholder_is_skipped_and_listed(source, word):
    samples = read(source, [word, "ann", "ann", word, "bo", "bo"])
    assert samples.columns["subject"] == ["ann", "ann", "bo", "bo"]
    assert [entry.reason for entry in samples.skipped] == ["has no subject"] * 2


@pytest.mark.parametrize(
    "subjects", [["-1", "1"], ["-1", "+1"], ["-2", "-1", "0"], ["Na", "Nan", "Bo"], ["NA", "JK", "AB"]]
)
def test_signed_classes_and_real_names_are_no_placeholders(subjects):
    assert read("array", subjects).columns["subject"] == subjects


def test_only_placeholders_are_no_subjects_and_embedding_keeps_every_image():
    assert not read_samples(manifest(subject=["-1", "N/A"]), labelled=None).has_subjects
    with pytest.raises(EarsweepError, match="every subject is a placeholder"):
        read_samples(Path("m.csv"))
    assert len(read_samples(manifest(subject=["-1", "ann"]), labelled=False)) == 2


def test_a_member_may_be_named_unknown():
    np.savez("t.npz", templates=VALUES)
    earsweep.enrol("t.npz", gallery="g.npz", subject="unknown")
    assert set(read_templates(Path("g.npz")).subjects) == {"unknown"}
    assert earsweep.match("g.npz", "t.npz")[0].candidates[0].subject == "unknown"


@pytest.mark.parametrize("source", TABLES)
def test_a_name_in_another_letter_case_is_the_same_subject(source):
    assert read(source, ["ANN", "Ann", " Ann", "ann", "bo"]).columns["subject"] == ["Ann"] * 4 + ["bo"]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("pair", [("07", "7"), ("7", "7.0"), ("A", "a"), ("ann", "ann."), ("xK3", "xk3")])
def test_spellings_that_may_be_one_subject_or_two_are_refused(source, pair):
    with pytest.raises(EarsweepError, match=f"`{pair[0]}` and `{pair[1]}` differ only"):
        read(source, [*pair, "bo"])


@pytest.mark.parametrize("source", ["folders", "paths"])
def test_folders_that_differ_in_letter_case_are_refused(source):
    with pytest.raises(EarsweepError, match="`Ann` and `ann` differ only"):
        read(source, ["Ann", "ann", "bo"])


@pytest.mark.parametrize(
    ("column", "cells", "expected"),
    [
        ("gender", "Female,female,female ,MALE,None,NA,-1", "Female,Female,Female,MALE,,,"),
        ("side", "left,l,Right,n/a", "L,L,R,"),
        ("session", "1,1,01,1.0,2,-1", "1,1,1,1,2,"),
        ("pose", "-30,-1,0", "-30,-1,0"),
        ("smiling", "-1,1,unknown", "-1,1,"),
        ("occlusion", "none,hair,#N/A", "none,hair,"),
        ("site", "north,south,None", "north,south,"),
        ("glasses", "YES,NO,NA", "YES,NO,"),
        ("region", "NA,EU,AS", "NA,EU,AS"),
    ],
)
def test_a_column_has_one_spelling_for_each_value(column, cells, expected):
    assert plain_values(cells.split(","), column) == expected.split(",")


def test_an_unknown_person_joins_no_subjects():
    file = manifest(subject=list("aabcde"), person=["Kim", "-1", "kim", "-1", "-1", "unknown"])
    assert read_samples(file).persons == ["Kim", "Kim", "Kim", "c", "d", "e"]


def test_filters_masks_and_groups_go_by_value():
    file = manifest(subject=list("aaabbb"), session=["May", "may", "?", "MAY", "June", "?"])

    def rows(**filters):
        return "".join(path[0] for path in read_data(DataSettings.parse({"data": file, **filters})).paths)

    assert (rows(where="session=mAy"), rows(min_sessions=2), rows(one_per="session")) == ("013", "345", "024")
    same = earsweep.evaluate(templates=VALUES, labels=file, same="session")
    different = earsweep.evaluate(templates=VALUES, labels=file, different="session")
    assert (same.genuine, same.impostor, different.genuine, different.impostor) == (1, 2, 1, 2)
    file = manifest(subject=list("aabbcc"), gender=["F", "f", "f", "F", "m", "M"])
    groups = earsweep.evaluate(templates=VALUES, labels=file, by="gender", fmr=0.5).groups
    assert {group.group: group.genuine for group in groups} == {"F": 2, "M": 1}


def test_a_table_that_earsweep_writes_reads_back_the_same():
    cells = ["=x", "-a", "@b", "+c d", "-30", "'=x", "''-a", "'tis", "o'=x", 'say "hi", ann']
    write_csv(Path("m.csv"), ["path", "subject", "=note"], zip(cells, cells, cells, strict=True))
    assert read_samples(Path("m.csv")).columns == dict.fromkeys(["path", "subject", "=note"], cells)
