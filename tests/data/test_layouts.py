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
