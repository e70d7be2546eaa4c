import json
import os
import struct
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image

import earsweep
from earsweep import EarsweepError
from earsweep.core import limits
from earsweep.data.reading import read_samples
from tests.support import call, metrics

pytestmark = pytest.mark.quick


def tree(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


@pytest.mark.parametrize("as_list", [False, True])
def test_awe_gives_each_images_side(tmp_path, as_list):
    tree(tmp_path, ["awe/001/01.png", "awe/001/02.png", "awe/002/01.png"])
    entries = [{"file": "02.png", "d": "r"}, {"file": "01.png", "d": "l"}]
    (tmp_path / "awe/001/annotations.json").write_text(
        json.dumps({"gender": "f", "data": entries if as_list else dict(enumerate(entries))})
    )
    found = read_samples(tmp_path)
    assert (found.layout, found.columns["subject"]) == ("AWE", ["001", "001", "002"])
    assert (found.columns["side"], found.columns["gender"]) == (["L", "R", ""], ["f", "f", ""])
    (tmp_path / "awe/002/annotations.json").write_text('{"data": [')
    with pytest.raises(EarsweepError, match=r"002/annotations\.json: cannot be read"):
        read_samples(tmp_path)


def test_uercs_parts_number_their_own_people(tmp_path):
    found = read_samples(
        tree(tmp_path, [f"Dataset/{part} Dataset/0001/01.png" for part in ("Train", "Test")])
    )
    assert (found.layout, found.columns["subject"], found.columns["split"]) == (
        "UERC",
        ["test/0001", "train/0001"],
        ["test", "train"],
    )


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["raw/001_1.bmp", "processed/221/001_1.bmp"], "`processed` is named like a part"),
        (
            [f"{site}/{s:03d}_{n}.bmp" for site in ("delhi", "pune") for s in range(12) for n in (1, 2)],
            "12 groups",
        ),
        (
            [f"{site}/p{s}/{n}.bmp" for site in ("delhi", "pune") for s in range(12) for n in (1, 2)],
            "12 groups",
        ),
        (["001_1.bmp", "001_2.bmp", "002_1.bmp", "old/001_1.bmp"], "most images lie beside"),
    ],
)
def test_an_ambiguous_folder_is_refused_with_a_pattern_that_works(tmp_path, names, cause):
    with pytest.raises(EarsweepError, match=cause) as refusal:
        read_samples(tree(tmp_path, [f"set/{name}" for name in names]))
    found = read_samples(tmp_path, pattern=str(refusal.value).split("'")[-2])
    assert set(found.columns["subject"]) == {name.split("/")[0] for name in names if "/" in name}
    assert len(read_samples(tmp_path, labelled=False)) == len(names)


def test_a_subjects_own_groups_are_no_doubt(tmp_path):
    names = [f"p{s}/{session}_{n}.jpg" for s in range(8) for session in range(12) for n in (1, 2)]
    assert len(set(read_samples(tree(tmp_path, names)).columns["subject"])) == 8


def test_a_pattern_names_subjects_and_columns(tmp_path):
    tree(tmp_path, ["ann-L-1.jpg", "x/bob-R-2.jpg", "logo.png"])
    found = read_samples(tmp_path, pattern=r"(?P<subject>\w+)-(?P<side>[LR])")
    assert (found.columns["subject"], found.columns["side"]) == (["ann", "bob"], ["L", "R"])
    assert found.skipped == (("logo.png", "does not match --subject-pattern"),)
    assert "matches no path" in call("inspect", tmp_path, "--subject-pattern", "zzz", code=2).stderr
    assert "no regular expression" in call("inspect", tmp_path, "--subject-pattern", "(", code=2).stderr


def test_inspect_draws_a_sheet(own_ears, tmp_path):
    found = earsweep.inspect(own_ears, sheet=tmp_path / "sheet.png")
    widths = [Image.open(file).width for file in own_ears.glob("*/*")]
    assert (found.width["least"], found.width["most"]) == (min(widths), max(widths))
    assert np.asarray(Image.open(found.sheet)).std() > 30


def odd_form(image, number, path):
    grey, turned = np.asarray(image), Image.Exif()
    turned[0x0112] = 6
    forms = [
        lambda: image.save(f"{path}.PNG"),
        lambda: image.convert("P").save(f"{path}.png"),
        lambda: image.convert("RGBA").save(f"{path}.png"),
        lambda: image.convert("RGB").convert("CMYK").save(f"{path}.tif"),
        lambda: Image.fromarray(grey.astype(np.uint16) * 257).save(f"{path}.png"),
        lambda: image.rotate(90, expand=True).save(f"{path}.png", exif=turned),
        lambda: image.save(f"{path}.webp", lossless=True),
        lambda: image.save(f"{path}.pgm"),
        lambda: image.save(f"{path}.Bmp"),
        lambda: image.save(f"{path}.gif"),
        lambda: image.save(f"{path}.jpg", "PNG"),
    ]
    forms[number % len(forms)]()


@pytest.mark.parametrize("decoder", ["pillow", "dali"])
def test_a_set_in_every_odd_form_gives_the_figures_of_its_clean_copy(ears, job, tmp_path, decoder):
    if decoder == "dali":
        pytest.importorskip("nvidia.dali")
    for number, file in enumerate(sorted(ears.glob("*/*"))):
        image, name = (
            Image.open(file).convert("L"),
            unicodedata.normalize("NFD", f"{file.parent.name}.Đặng [tai] (phải)"),
        )
        for folder in (tmp_path / "clean" / file.parent.name, tmp_path / "odd" / name):
            folder.mkdir(parents=True, exist_ok=True)
        image.convert("RGB").save(tmp_path / "clean" / file.parent.name / f"{file.stem}.png")
        odd_form(image, number, folder / file.stem)
    tree(tmp_path / "odd", [f"{name}/._1.jpg", f"{name}/Thumbs.db", "__MACOSX/a/1.jpg", f"{name}/empty.jpg"])
    (folder / "cut.jpg").write_bytes(file.read_bytes()[:900])
    clean, odd = (
        earsweep.sweep(tmp_path / n, **job | {"decoder": decoder, "out": tmp_path / f"{n}-run"})
        for n in ("clean", "odd")
    )
    assert len(odd.skipped) == 2
    np.testing.assert_allclose(metrics(odd), metrics(clean), atol=1e-4)


def giant_png():
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 50_000, 50_000, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(1000))) + chunk(b"IEND", b"")


@pytest.mark.parametrize("decoder", ["pillow", "dali"])
def test_files_beyond_the_limits_are_skipped_unread(own_ears, job, decoder):
    if decoder == "dali":
        pytest.importorskip("nvidia.dali")
    (own_ears / "001/giant.png").write_bytes(giant_png())
    with (own_ears / "001/long.jpg").open("wb") as file:
        file.truncate(limits.MAX_IMAGE_BYTES + 1)
    os.mkfifo(own_ears / "001/pipe.jpg")
    reasons = [reason for _, reason in earsweep.sweep(own_ears, **job | {"decoder": decoder}).skipped]
    assert reasons == [
        "larger than the limit of 150,000,000 pixels",
        "larger than the limit of 1.0 GB",
        "not a regular file",
    ]


def test_counts_and_text_beyond_the_limits_are_refused(own_ears, tmp_path, monkeypatch):
    with (tmp_path / "long.csv").open("wb") as file:
        file.truncate(limits.MAX_TABLE_BYTES + 1)
    (tmp_path / "deep.yaml").write_text("a: &a [x, x]\nlayers: [*a, *a]\n")
    monkeypatch.setattr(limits, "MAX_IMAGES", 11)
    for arguments, cause in (
        (("inspect", own_ears), "limit of 11 images"),
        (("inspect", tmp_path / "long.csv"), "limit of 4.0 GB"),
        (("evaluate", tmp_path / "long.csv"), "limit of 4.0 GB"),
        (("run", tmp_path / "long.csv"), "limit of 10.0 MB"),
        (("run", tmp_path / "deep.yaml"), "nests too deeply"),
    ):
        assert cause in call(*arguments, code=2).stderr


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (
            "CASIA-Iris",
            {
                "set/000/L/S1000L01.jpg": {"subject": "000-L", "person": "000", "side": "L"},
                "set/000/R/S1000R01.jpg": {"subject": "000-R", "person": "000", "side": "R"},
                "set/001/L/S1001L01.jpg": {"subject": "001-L", "person": "001", "side": "L"},
            },
        ),
        (
            "CASIA-Iris",
            {
                "Interval/001/L/S1001L01.jpg": {"subject": "Interval/001-L"},
                "Lamp/001/L/S2001L01.jpg": {"subject": "Lamp/001-L"},
                "Twins/00/1L/S3001L01.jpg": {"subject": "Twins/00/1-L"},
                "Twins/00/2L/S3002L01.jpg": {"subject": "Twins/00/2-L"},
            },
        ),
        (
            "UFPR-Periocular",
            {
                "aligned/C0001S1I01.jpg": None,
                "periocularCropped/C0001S1I01L.jpg": {"subject": "0001-L", "person": "0001", "session": "1"},
                "periocularCropped/C0001S2I01R.jpg": {"subject": "0001-R", "person": "0001", "side": "R"},
            },
        ),
        (
            "UBIRIS.v1",
            {
                "Sessao_1/1/Img_1_1_1.jpg": {"subject": "1", "session": "1"},
                "Sessao_1/12/Img_12_1_1.jpg": {"subject": "12", "session": "1"},
                "Sessao_2/1/Img_1_2_1.jpg": {"subject": "1", "session": "2"},
            },
        ),
        (
            "subject folders",
            {
                "ann/left/1.jpg": {"subject": "ann", "side": "L"},
                "ann/R/day 2/1.jpg": {"subject": "ann", "side": "R"},
                "bo/1.jpg": {"subject": "bo", "side": ""},
                "L/1.jpg": {"subject": "L", "side": ""},
            },
        ),
    ],
)
def test_a_layout_gives_subjects_and_columns(tmp_path, layout, expected):
    found = read_samples(tree(tmp_path, expected))
    assert found.layout == layout
    assert [path for path, _ in found.skipped] == [path for path, cells in expected.items() if not cells]
    for row, path in enumerate(found.paths):
        assert {name: found.columns[name][row] for name in expected[path]} == expected[path]


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize(
    ("names", "subjects"),
    [
        (["ann/200_0.bmp", "ann/200_1.bmp"], ["ann", "ann"]),
        (["ann/200_0.bmp", "ann/extra.bmp"], ["ann", "ann"]),
        (["delhi/001_1.bmp", "delhi/002_1.bmp"], ["001", "002"]),
        (["probes/001_1.bmp", "probes/001_2.bmp"], ["001", "001"]),
    ],
)
def test_a_lone_folder_is_the_subject_unless_numbers_tell_several_apart(tmp_path, names, subjects, labelled):
    assert read_samples(tree(tmp_path, names), labelled).columns["subject"] == subjects


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ([f"UBIRIS_{size}/Sessao_1/1/Img_1_1_1.jpg" for size in ("200_150", "800_600")], "several sizes"),
        (["L/001/1.jpg", "R/001/1.jpg"], "named like sides"),
    ],
)
def test_folders_of_sizes_or_sides_are_no_subjects(tmp_path, names, cause):
    with pytest.raises(EarsweepError, match=cause):
        read_samples(tree(tmp_path, names))
