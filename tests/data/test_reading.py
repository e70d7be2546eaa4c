import csv
import os
import random

import pytest

from earsweep import EarsweepError
from earsweep.core import limits
from earsweep.data import csv_reader
from earsweep.data import table as tables
from earsweep.data.label_files import read_labels
from earsweep.data.reading import read_samples

pytestmark = pytest.mark.quick


def touch(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
    return root


def table(samples):
    return list(zip(samples.paths, samples.columns["subject"], strict=True))


def test_subject_folders_come_in_natural_order_without_clutter(tmp_path):
    clutter = ("2/._2.jpg", "2/Thumbs.db", "__MACOSX/2/2.jpg", ".git/x.png", "notes.txt")
    samples = read_samples(touch(tmp_path, "10/a (1).JPG", "2/10.png", "2/2.jpg", "2/left/1.webp", *clutter))
    assert table(samples) == [
        ("2/2.jpg", "2"),
        ("2/10.png", "2"),
        ("2/left/1.webp", "2"),
        ("10/a (1).JPG", "10"),
    ]
    assert not samples.skipped


def test_a_wrapping_folder_is_no_subject_and_file_names_do_not_overrule_folders(tmp_path):
    samples = read_samples(touch(tmp_path, "Images/052/052_1.jpg", "Images/053/052_1.jpg", "Description.txt"))
    assert table(samples) == [("Images/052/052_1.jpg", "052"), ("Images/053/052_1.jpg", "053")]


@pytest.mark.parametrize("folders", [("", ""), ("subset-1/", "subset-2/")])
def test_numbered_files_name_their_subject(tmp_path, folders):
    samples = read_samples(touch(tmp_path, folders[0] + "001_1.bmp", folders[1] + "002_back_ear.jpg"))
    assert samples.columns["subject"] == ["001", "002"]


def test_an_image_beside_the_subject_folders_is_listed(tmp_path):
    samples = read_samples(touch(tmp_path, "a/1.jpg", "b/1.jpg", "cover.jpg"))
    assert len(samples) == 2 and samples.skipped == (("cover.jpg", "not in a subject's folder"),)


def test_links_are_followed_but_loops_are_not(tmp_path):
    touch(tmp_path, "set/a/1.jpg", "elsewhere/1.jpg")
    (tmp_path / "set/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/a/loop").symlink_to(tmp_path / "set")
    assert read_samples(tmp_path / "set").paths == ["a/1.jpg", "b/1.jpg"]


def test_a_name_that_is_not_utf8_can_be_stored_and_opened(tmp_path):
    samples = read_samples(touch(tmp_path, os.fsdecode(b"caf\xe9/1.jpg"), "z/1.jpg"))
    assert samples.paths[0].encode() == rb"caf\xe9/1.jpg" and samples.files[0].exists()


@pytest.mark.parametrize(
    ("files", "cause"), [(["a.txt"], "no images"), (["1_1.jpg", "ear.jpg"], r"ear\.jpg")]
)
def test_a_folder_without_subjects_is_refused(tmp_path, files, cause):
    with pytest.raises(EarsweepError, match=cause):
        read_samples(touch(tmp_path, *files))


@pytest.mark.parametrize(
    "text",
    [
        "path,subject\nb/1.jpg,007\na/1.jpg,Na\n",
        "\ufeffPath;Subject\r\nb\\1.jpg;007\r\n;\r\n./a/1.jpg;Na",
        "Ears, 2026\n\nsubject\tPATH\t\n007\tb/1.jpg\t\n\nNa\ta/1.jpg\t\n",
        'sep=,\n"path", "subject"\n"b/1.jpg", "007"\npath,subject\n a/1.jpg , Na \n',
        'path,subject\n"b/1.jpg","007" \n"a/1.jpg","Na" \n',
    ],
)
def test_a_manifest_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "set.csv").write_bytes(text.encode())
    samples = read_samples(tmp_path / "set.csv")
    assert table(samples) == [("b/1.jpg", "007"), ("a/1.jpg", "Na")]
    assert samples.files[0] == tmp_path / "b/1.jpg"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"file,id\na.jpg,1\n", "no header with the columns path and subject"),
        (b"path,subject\n", "no rows"),
        (b"path,subject\na.jpg,\n", "line 2: `subject` is empty"),
        (b"path,subject\na.jpg,1\n./a.jpg,1\n", "line 3: a.jpg is on line 2 too"),
        (b"path,subject\na,b.jpg,1\n", "line 2: has more cells"),
        (b'path,subject\na.jpg,"1\nb.jpg,2\n', "quote"),
        (b'path,subject,note\na.jpg,1,"x\nb.jpg,2,y\n', "quote"),
        (b'path,subject,note\na.jpg,1,x\nb.jpg,2,"y\n', "line 3: .*quote"),
        (b"path,subject\r\na.jpg,1\r\nb.jpg,Ren\xe9e\r\n", "line 3, at 'b.jpg,Ren"),
        (b"path,subject,Subject\na.jpg,1,2\n", "two columns named"),
        ("path,subject\na.jpg,1\n".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_faulty_manifest_is_refused_with_its_cause(tmp_path, content, cause):
    (tmp_path / "set.csv").write_bytes(content)
    with pytest.raises(EarsweepError, match=cause):
        read_samples(tmp_path / "set.csv")


def test_labels_that_look_alike_are_one_subject(tmp_path):
    rows = "a,Lê A\nb,Le\u0302\u00a0A\u200b\nc,007\n"
    (tmp_path / "set.csv").write_text("path,subject\n" + rows, encoding="utf-8")
    assert read_samples(tmp_path / "set.csv").subjects.tolist() == [0, 0, 1]


@pytest.mark.parametrize("block", [28, 40, 10**6])
@pytest.mark.parametrize("seed", range(4))
def test_rows_and_line_numbers_do_not_depend_on_where_blocks_end(tmp_path, monkeypatch, block, seed):
    monkeypatch.setattr(csv_reader, "BLOCK_BYTES", block)
    notes = [
        ",x",
        ",x",
        ',"a,b"',
        ', "a,b"',
        ',"two\n\nlines"',
        ',5" wide',
        ',"say ""hi"""',
        "",
        ",x,,",
        ",é\n",
    ]
    rows = [f"{n}.jpg,s{n}{note}\n" for n, note in enumerate(random.Random(seed).choices(notes, k=60))]
    (tmp_path / "set.csv").write_text("Title\npath,subject,note\n" + "".join(rows), encoding="utf-8")
    reader = csv.reader("".join(rows).splitlines(keepends=True), skipinitialspace=True)
    expected = [(2 + reader.line_num, *[*cells, ""][:3]) for cells in reader if cells]
    batches = tables.read_batches(
        tmp_path / "set.csv", csv_reader.Header(2, ",", ["path", "subject", "note"])
    )
    columns = ([lines, *map(tables.as_list, cells.values())] for lines, cells in batches)
    assert [row for batch in columns for row in zip(*batch, strict=True)] == expected


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_manifest_one_line_over_the_limit_is_refused_before_it_is_parsed(tmp_path, monkeypatch, end):
    monkeypatch.setattr(limits, "MAX_IMAGES", 3)
    monkeypatch.setattr(csv_reader, "HEAD_BYTES", 23)
    text = "Title\n\npath,subject\na,1\n\nb,1\nc,1\n".replace("\n", end)
    (tmp_path / "set.csv").write_bytes(text.encode())
    assert len(read_samples(tmp_path / "set.csv")) == 3
    (tmp_path / "set.csv").write_bytes(text.encode() + b"too,many,cells")
    with pytest.raises(EarsweepError, match="limit of 3 images"):
        read_samples(tmp_path / "set.csv")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Subject;side\nann ;L\n;R\nann;R\n", [("1", "ann"), ("2", ""), ("3", "ann")]),
        ("a\\1, left.jpg\nb/1.jpg\n", [("a/1, left.jpg", ""), ("b/1.jpg", "")]),
        ("path,subject\na.jpg,\nb.jpg,bo\n", [("a.jpg", ""), ("b.jpg", "bo")]),
    ],
)
def test_labels_of_templates_need_only_paths_or_subjects(tmp_path, text, expected):
    (tmp_path / "labels.csv").write_text(text)
    assert table(read_labels(tmp_path / "labels.csv")) == expected


def test_every_picture_is_listed_whether_or_not_it_can_be_read(tmp_path):
    pictures = ["a/1.jfif", "a/2.avif", "a/3.JP2", "b/1.heic", "b/2.CR2"]
    assert read_samples(touch(tmp_path, *pictures, "a/features.h5", "b/paper.pdf")).paths == pictures
