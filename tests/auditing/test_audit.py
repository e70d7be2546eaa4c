import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

import earsweep
from earsweep.auditing.labels import find_same_people, find_suspects
from earsweep.data.reading import read_samples
from earsweep.data.synthetic import write_ears
from tests.support import SMALL_FIT, need_weights, read_csv


def probable(result, name, *keys):
    lines = read_csv(result.out / f"{name}.csv")
    return {tuple(line[key] for key in keys) for line in lines if line["probable"] == "True"}


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def photographs(folder, *counts):
    """A subject's synthetic ears are copies of one picture. A grain of its own makes each a photograph."""
    random = np.random.default_rng(0)
    for file in sorted(write_ears(folder, *counts).glob("*/*")):
        image = Image.open(file)
        grain = Image.fromarray(random.normal(0, 6, (48, 48)).astype("f4")).resize(image.size)
        Image.fromarray((np.asarray(image) + np.asarray(grain)[..., None]).clip(0, 255).astype("u1")).save(
            file
        )
    return folder


@pytest.fixture
def flawed(tmp_path):
    """Ten subjects with copies and a wrong label. Subject 010 is also subject -x."""
    ears = photographs(tmp_path / "ears", 10, 12)
    shutil.copy(ears / "001/1.jpg", ears / "001/exact.jpg")
    image = Image.open(ears / "002/1.jpg")
    ImageOps.scale(image, 0.8).save(ears / "002/small.jpg", quality=95)
    ImageOps.mirror(Image.open(ears / "003/1.jpg")).save(ears / "004/mirrored.png")
    (ears / "005/2.jpg").rename(ears / "006/wrong.jpg")
    (ears / "-x").mkdir()
    for number in range(1, 7):
        (ears / f"010/{number}.jpg").rename(ears / f"-x/{number}.jpg")
    (ears / "007/broken.jpg").write_text("?")
    return ears


def test_an_audit_finds_what_was_planted_and_changes_nothing(flawed, tmp_path):
    need_weights("timm/resnet18.a1_in1k")
    before = contents(flawed)
    result = earsweep.audit(flawed, out=tmp_path / "audit")
    assert contents(flawed) == before and result.skipped == [("007/broken.jpg", "not an image")]
    assert probable(result, "duplicates", "path_a", "path_b", "kind", "mirrored") == {
        ("001/1.jpg", "001/exact.jpg", "exact", "False"),
        ("002/1.jpg", "002/small.jpg", "near", "False"),
        ("003/1.jpg", "004/mirrored.png", "near", "True"),
    }
    assert ("006/wrong.jpg", "005") in probable(result, "mislabelled", "path", "looks_like")
    assert probable(result, "same_person", "subject_a", "subject_b") == {("010", "'-x")}

    cleaned = read_samples(result.out / "cleaned.csv")
    kept = {file.resolve().relative_to(flawed).as_posix() for file in cleaned.files}
    gone = {
        "001/exact.jpg",
        "002/small.jpg",
        "004/mirrored.png",
        "006/wrong.jpg",
        "007/broken.jpg",
    }
    assert not gone & kept and len(kept) >= len(before) - len(gone) - 3
    assert len(set(cleaned.columns["subject"])) == 10 and result.eer["cleaned"] < result.eer["all"]
    assert (result.out / "report.html").read_text().count("<img") > 10


def test_overlap_with_a_training_set_or_split_is_listed(tmp_path):
    ears = photographs(tmp_path / "all", 10, 8)
    encoder = earsweep.fit(ears, out=tmp_path / "encoder", **SMALL_FIT).out
    test, training = tmp_path / "test", tmp_path / "training"
    for file in ears.glob("*/*"):
        is_test = file.parent.name <= "004" or (file.parent.name == "005" and file.stem <= "4")
        (target := (test if is_test else training) / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, target)
    shutil.copy(test / "001/1.jpg", training / "006/leak.jpg")
    result = earsweep.audit(test, against=training, encoder=encoder, no_pictures=True, out=tmp_path / "audit")
    expected = {("image", "001/1.jpg", "006/leak.jpg"), ("person", "005", "005")}
    assert probable(result, "overlap", "kind", "test", "training") == expected
    assert result.kept == 31 and "<img" not in (result.out / "report.html").read_text()

    lines = [
        f"{file},{file.parent.name},{part.name}\n" for part in (test, training) for file in part.glob("*/*")
    ]
    (tmp_path / "both.csv").write_text("path,subject,split\n" + "".join(lines))
    result = earsweep.audit(tmp_path / "both.csv", encoder=encoder, out=tmp_path / "split")
    assert probable(result, "overlap", "kind", "test") == {
        ("image", str(test / "001/1.jpg")),
        ("subject", "005"),
    }


@pytest.mark.quick
def test_clean_labels_give_no_probable_finding_and_lone_images_no_error():
    random, subjects = np.random.default_rng(0), np.r_[np.arange(400) // 5, 80, 81]
    values = random.normal(size=(402, 128)) + 0.6 * random.normal(size=(82, 128))[subjects]
    values /= np.linalg.norm(values, axis=1, keepdims=True)
    assert not any(
        each.is_probable for each in find_suspects(values, subjects) + find_same_people(values, subjects)
    )
    assert find_suspects(values[:3], np.arange(3)) == find_same_people(values[:3], np.arange(3)) == []


@pytest.mark.quick
def test_templates_that_tell_nobody_apart_call_no_label_wrong():
    values = np.random.default_rng(0).normal(size=(400, 128))
    suspects = find_suspects(values / np.linalg.norm(values, axis=1, keepdims=True), np.arange(400) // 20)
    assert len(suspects) > 300 and not any(each.is_probable for each in suspects)
