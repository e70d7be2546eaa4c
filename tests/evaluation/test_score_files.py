import csv
import json
import os
from itertools import product

import numpy as np
import pytest

import earsweep
from earsweep import EarsweepError
from earsweep.core import limits
from earsweep.data import csv_reader, score_reader
from earsweep.data.scores import read_score_lists, read_score_table
from tests.support import call, python

pytestmark = pytest.mark.quick

BOB = "probe_subject_id,bio_ref_subject_id,score\n"
TRIALS = [(1, 1, 0.9), (2, 2, 0.8), (3, 3, 0.4), (1, 2, 0.5), (2, 3, 0.3), (3, 1, 0.1)]


@pytest.fixture
def saved(tmp_path):
    def save(text, name="scores.txt"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    "text",
    [
        "score,genuine\n0.9,1\n0.4,1\n0.5,0\n0.1,0\n",
        "score,genuine\r0.9,1\r0.4,1\r0.5,0\r0.1,0",
        "score,genuine,note\n0.9,1\n0.4,1,a,\n\ufeffscore,genuine,note\n0.5,0,\n0.1,0,b\n",
        "\ufeffRun 3\n\nGenuine;Score\r\nTRUE;0,9\r\nTRUE;0,4\r\n;\r\nFALSE;0,5\r\nFALSE;0,1\r\n",
        BOB + "A B,A\xa0B,0.9\n01,01,0.4\n1,01,0.5\n1,2,0.1\n",
        BOB + 'a, "a",0.9\n"b\nc","b\nc",0.4\nNA,nan,0.5\n#1,2,0.1\n',
        "# bob.measure\n1 0.9\n1 0.4\n-1 0.5\n-1 0.1\n",
        "1.000e+00 9e-1\n1.000e+00 4e-1\n-1.000e+00 5e-1\n-1.000e+00 1e-1\n",
        "a a p 0.9\n# a a 2020\nb  b\tp 0.4\na b p 0.5\nb a p 0.1\n",
    ],
)
def test_score_tables_read_alike(saved, text):
    found = read_score_table(saved(text))
    assert (found.values.tolist(), found.genuine.tolist()) == ([0.9, 0.4, 0.5, 0.1], [1, 1, 0, 0])


@pytest.mark.parametrize(
    "text",
    [
        "0.9\n0.4",
        "Run 3\nscore\n0,9\n\n 4e-1 \n",
        "Scores, run 3\n0,9\n0,4\n",
        "a b 0.9\n#c d 0.7\n7 8 0.4\n",
        "\ufeff0.9\r\n# note\r\n0.4\r\n",
        ",0\n0,0.9\n1,0.4\n",
        "score,id\n0.9,1\n0.4,2\n",
        "score id\n0.9 1\n0.4 2\n",
        "Similarity,quality\n0.9,0.2\n0.4,0.3\n",
        "Genuine scores\n0.9\n0.4\n",
        "0.9 a b\n0.4 c d\n",
        "0.9;\n0.4;\n",
        "a, b, 0.9\nc, d, 0.4\n",
        "a;b;0,9;\nc;d;0,4;\n",
        "File name\tScore\na b\t0,9\nc\t0,4\n",
    ],
)
def test_score_lists_read_alike(saved, text):
    found = read_score_lists(saved(text), [0.5])
    assert found.values.tolist() == [0.9, 0.4, 0.5]


# Each form's header and line, with a comma for the separator. The first four are lists of one class.
FORMS = [
    ("", "{score}"),
    ("score", "{score}"),
    ("", "{a},{b},{score}"),
    ("probe,score,quality", "{a},{score},0.25"),
    ("score,genuine", "{score},{truth}"),
    ("genuine,similarity", "{truth},{score}"),
    (BOB.strip(), "{a},{b},{score}"),
    ("", "{sign},{score}"),
    ("", "{a},{b},probe,{score}"),
    ("", "{a},model,{b},probe,{score}"),
]


@pytest.mark.parametrize(("header", "line"), FORMS)
def test_separator_case_title_and_line_end_change_no_score(saved, header, line):
    random = np.random.default_rng(0)
    people, scores = random.integers(0, 3, (30, 2)), random.normal(size=30).round(4)
    scores[[7, 20]] = np.nan
    is_list = (header, line) in FORMS[:4]
    titles = ["", "Scores of run 3\n", "Genuine and impostor, 2024\n\n", "# made by hand\n", "Run 3{0}{0}\n"]
    for separator, case, title, ending in product(",;\t| ", (str, str.upper), titles, ("\n", "\r\n", "\r")):
        failed = "" if separator != " " and "," in line and random.random() < 0.5 else "nan"
        rows = [
            line.format(a=f"s{a}", b=f"s{b}", truth=a == b, sign=1 if a == b else -1, score=score)
            for (a, b), score in zip(people, scores, strict=True)
        ]
        table = "\n".join([header] * bool(header) + rows).replace(",", separator).replace("nan", failed)
        text = case(title.format(separator * (separator == ";")) + table + "\n").replace("\n", ending)
        found = read_score_lists(saved(text), [0]) if is_list else read_score_table(saved(text))
        np.testing.assert_equal(found.values[: -1 if is_list else None], scores, text)
        assert is_list or (found.genuine == (people[:, 0] == people[:, 1])).all(), text


@pytest.mark.parametrize("line", ["{0} {1} probe-{1} {2}\n", "{0} model-{0} {1} probe-{1} {2}\n"])
def test_bobs_four_and_five_columns(saved, line):
    found = earsweep.evaluate(saved("".join(line.format(*trial) for trial in TRIALS)))
    assert (found.genuine, found.impostor, found.eer, found.threshold_at_eer) == (
        3,
        3,
        pytest.approx(1 / 3),
        0.5,
    )


@pytest.mark.parametrize(
    "cell", ["nan", "-NaN", "", "NA", "FAILED", "#N/A", "#DIV/0!", "#WERT!", "#NV", "Err:502"]
)
def test_a_failed_capture_is_counted_and_is_a_non_match(saved, cell):
    file = saved(BOB + "".join("{},{},{}\n".format(*trial) for trial in [*TRIALS, (1, 3, cell)]))
    done = call("evaluate", file, "--json")
    found = json.loads(done.stdout)
    assert (found["eer"], found["impostor"], found["failed"]) == (0.25, 4, 1)
    assert "1 comparison(s) have no score" in done.stderr


@pytest.mark.parametrize(
    "text", ["0.9\n#N/A\n0.8\n#DIV/0!\n", '#NAME?\n0.9\n""\n0.8\n', "nan\n0.9\n0.8\nNaN"]
)
def test_spreadsheet_errors_in_a_list_are_no_comments(saved, caplog, text):
    found = earsweep.evaluate(genuine=saved(text), impostor=[0.1, 0.2])
    assert (found.genuine, found.failed) == (4, 2) and "2 of them genuine" in caplog.text


@pytest.mark.parametrize("header", ["id,score", "id, score", "Pair ID,Similarity", ",0"])
def test_a_header_of_two_columns_rules_out_a_decimal_comma(saved, header):
    found = read_score_lists(saved(f"{header}\n1,90\n2,80\n3,70\n"), [0])
    assert found.values.tolist() == [90, 80, 70, 0]


@pytest.mark.parametrize(
    "text",
    ["a 90\nb1 70\nc2 85", "7 2 90\n3 9 70\n5 1 85", "Run 3\n1 90\n2 70\n3 85", "id,x\n7,90\n3,70\n5,85"],
)
def test_whole_scores_after_names_or_numbers_are_read(saved, text):
    assert read_score_lists(saved(text), [0]).values.tolist() == [90, 70, 85, 0]


def test_one_clear_decimal_comma_settles_the_others(saved):
    found = read_score_lists(saved("1,204\n1,530\n"), saved("0,120\n", "other.txt"))
    assert found.values.tolist() == [1.204, 1.53, 0.12]


@pytest.mark.parametrize(
    ("text", "warns"), [("0\n5\n7\n", True), ("0\n0.5\n0\n", False), ("0.0\n0.5\n1.5", False)]
)
def test_a_leading_zero_that_is_a_score(saved, caplog, text, warns):
    assert len(read_score_lists(saved(text), [0]).values) == 4
    assert ("pandas" in caplog.text) == warns


@pytest.mark.parametrize(
    ("text", "as_list", "cause"),
    [
        ("987\n1,204\n1,530\n", True, "line 2: in `1,204`, the comma is ambiguous"),
        ("98,5\n1.204\n", True, "line 2: in `1.204`, the point is ambiguous"),
        ('score,genuine\n987,0\n"1,204",1\n', False, "line 3: in `1,204`"),
        ("0\n0.9\n0.8\n", True, "line 1: `0` may be a score, or the header"),
        ("0\n90\n80\n", True, "line 1: `0` may be a score, or the header"),
        ("a,b,about 0.9\na,c,0.8\nb,c,0.7\n", True, "line 1: the score `about 0.9`"),
        ("1,25\n0,75\n1,5\n", False, "no header"),
        ("0.9 0.3\n0.8 0.7\n", True, "column 1 or column 2"),
        ("0.9,1\n0.8,1\n0.7,0\n", True, "column 1 or column 2"),
        ("90;1\n95;2\n99;3\n", True, "column 1 or column 2"),
        ("90 31\n70 85\n80 12\n", True, "column 1 or column 2"),
        ("cosine,distance\n0.9,0.1\n0.8,0.2\n", True, "column 1 or column 2"),
        ("a a 0.9 1\na b 0.1 0\n", False, "column 3 or column 4"),
        ("0.9\n\n0.8\n\n0.7\n0.6\n\n0.5\n0.4\n0.3\n\n0.2\n", True, "line 2: this empty line"),
        (BOB + "7,07,0.9\n10,10,0.8\n10,07,0.1\n", False, "`07` and `7`"),
        (b"PK\x03\x04\xff", True, "binary.*npy"),
        (b"\x89HDF\r\n\x1a\n\0\0", False, "binary.*npz"),
        ("1,90\n2,80\n3,70\n", True, "`1,90` may have a decimal comma"),
        ("1\n\n-inf\n2\n", True, "line 3: the score `-inf`"),
        ("1\n0x10\n", True, "line 2: the score `0x10`"),
        ("1\n2 3\n", True, "line 2: has 2 fields"),
        ("id,score\n1,90\n2,80\nTotal,170\n", True, "line 4: `Total` is no comparison"),
        ("id\n1\n2\n", True, "last column is `id`"),
        ("1 2 3\n", True, "one line"),
        ("", True, "no scores"),
        ("nan\n", True, "no genuine"),
        ("0.5\n".encode("utf-16"), True, "UTF-8"),
        ("genuine,score\n1,0.5\n0,0.4\n", True, "Give it as SCORES"),
        ("score,genuine\n1,1\ninf,0\n", False, "line 3"),
        ("score,genuine\n1,1\n2,maybe\n", False, "line 3: `maybe`"),
        ("score,genuine\n1,1\n0,5,1\n", False, "line 3: has more cells"),
        ("genuine,score\n1,1\n0", False, "line 3: has fewer cells"),
        ("score,genuine\n1,1\n", False, "no impostor"),
        ("score,genuine\n", False, "no scores"),
        ("score,genuine,score\n1,1,1\n", False, "two columns"),
        (BOB + "a,a,1\n,,0.5\n", False, "line 3: a subject is empty"),
        (BOB + 'a,a,1\n"a,b,0.5\nb,c,0.2\n', False, "stray quote"),
        (BOB + 'a,a,1\n"a,b,0.5\nb",c,0.2\n', False, "stray quote"),
        ("a,b\n1,1\n", False, "no header"),
        ("Ann Lee\tAnn Lee\t0.9\nAnn Lee\tAnn Ray\t0.1\n", False, "no header"),
        ("a b score label\nx x 0.9 1\nx y 0.1 0\n", False, "no header"),
    ],
)
def test_a_faulty_score_file_is_named(saved, text, as_list, cause):
    file = saved(text)
    with pytest.raises(EarsweepError, match=f"scores.txt.*{cause}"):
        earsweep.evaluate(**({"genuine": file, "impostor": [0]} if as_list else {"scores": file}))


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("size", [150, 1000, 2**21])
def test_blocks_of_any_size_read_what_was_written(tmp_path, monkeypatch, ending, size):
    monkeypatch.setattr(csv_reader, "BLOCK_BYTES", size)
    random = np.random.default_rng(0)
    names = np.array(["a", "b,c", 'd"e', "f\ng", "NA", "\xe9"])
    people, values = random.choice(6, (500, 2), p=[0.5, 0.1, 0.1, 0.03, 0.17, 0.1]), random.normal(size=500)
    with (file := tmp_path / "scores.csv").open("w", newline="", encoding="utf-8") as text:
        rows = [BOB.strip().split(","), *zip(*names[people].T, values.tolist(), strict=True)]
        csv.writer(text, lineterminator=ending).writerows(rows)
    found = read_score_table(file)
    np.testing.assert_equal([found.values, found.genuine], [values, people[:, 0] == people[:, 1]])
    assert len({*zip(found.people.ravel(), people.ravel(), strict=True)}) == 6

    file.write_bytes(file.read_bytes() + b"a,a,high")
    with pytest.raises(EarsweepError, match=f"line {502 + (people == 3).sum()}: the score `high`"):
        read_score_table(file)


@pytest.mark.parametrize(
    "text", [BOB + "a,a,1\na,b,\nb,a,0\n", "a a p 1\na b p nan\nb a p 0\n", "1\t1\n-1\t0"]
)
def test_regular_files_are_not_read_line_by_line(saved, monkeypatch, text):
    monkeypatch.setattr(score_reader.ScoreReader, "from_rows", None)
    values = read_score_table(saved(text)).values
    assert values[~np.isnan(values)].tolist() == [1, 0]


@pytest.mark.parametrize("name", ["scores.csv", "scores.npy"])
def test_a_file_past_the_limit_and_a_pipe_are_refused_unread(tmp_path, name):
    with (tmp_path / name).open("wb") as file:
        file.truncate(limits.MAX_TABLE_BYTES + 1)
    os.mkfifo(tmp_path / f"pipe-{name}")
    for file, cause in ((name, "limit"), (f"pipe-{name}", "pipe|regular file")):
        with pytest.raises(EarsweepError, match=cause):
            earsweep.evaluate(genuine=tmp_path / file, impostor=[0])


def test_a_score_file_is_evaluated_without_the_heavy_libraries(saved):
    file = saved(BOB + "".join("{},{},{}\n".format(*trial) for trial in [*TRIALS, (4, 1, 0.2)]))
    done = python("-X", "importtime", "-m", "earsweep", "evaluate", file)
    imported = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert "EER from" in done.stdout and "pyarrow" in imported
    assert not imported & {"torch", "scipy", "matplotlib"}


def test_subjects_are_numbered_alike_however_the_file_is_cut_or_spaced(saved, monkeypatch):
    """Seeded intervals resample subjects by their numbers."""
    lines = [f"s{a},s{b},0.5\n" for a, b in np.random.default_rng(0).integers(40, size=(60, 2))] + [
        "s1,s1,1\n"
    ]
    plain = read_score_table(saved(BOB + "".join(lines))).people
    assert plain[:3, 0].tolist() == [0, 1, 2]
    assert np.array_equal(read_score_table(saved(BOB + ",,\n".join(lines))).people, plain)
    monkeypatch.setattr(csv_reader, "BLOCK_BYTES", 128)
    assert np.array_equal(read_score_table(saved(BOB + "".join(lines))).people, plain)
