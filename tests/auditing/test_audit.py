import csv
import shutil
import zipfile

import numpy as np
import pytest
from PIL import Image, ImageOps

import earsweep
from earsweep.auditing.labels import find_suspects
from earsweep.auditing.people import SamePerson, find_same_people, to_join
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
    assert (result.out / "pictures.html").read_text().count("<img") > 10
    page = (result.out / "report.html").read_text()
    assert "<img" not in page and "wrong.jpg" not in page and tmp_path.name not in page
    assert "there are probably 3 pair(s) of copies" in page.partition("<h2>")[0]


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
    assert result.kept == 31 and not (result.out / "pictures.html").exists()

    lines = [
        f"{file},{file.parent.name},{part.name},{'ann' * (file.parent.name in ('002', '009'))}\n"
        for part in (test, training)
        for file in part.glob("*/*")
    ]
    (tmp_path / "both.csv").write_text("path,subject,split,person\n" + "".join(lines))
    result = earsweep.audit(tmp_path / "both.csv", encoder=encoder, out=tmp_path / "split")
    assert probable(result, "overlap", "kind", "test") == {
        ("image", str(test / "001/1.jpg")),
        ("subject", "005"),
        ("person", "002"),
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


def from_another_camera(subjects, strength=1.0, offset=0.0, seed=0):
    """Unit templates that all lean one way by `offset`, and that differ in how much noise they have."""
    random = np.random.default_rng(seed)
    noise = random.uniform(0.7, 1.3, 200)[subjects, None] * random.normal(size=(len(subjects), 128))
    values = strength * random.normal(size=(200, 128))[subjects] + noise + offset
    return values / np.linalg.norm(values, axis=1, keepdims=True)


def joined(values, labels):
    return {pair[:2] for pair in find_same_people(values, labels) if pair.is_probable}


@pytest.mark.quick
@pytest.mark.parametrize("offset", [0, 3, 10])
def test_one_person_is_told_from_impostors_at_any_level_of_scores(offset):
    people = np.r_[np.arange(360) // 6, [7] * 6]
    assert joined(from_another_camera(people, 1.5, offset), np.arange(366) // 6) == {(7, 60)}


@pytest.mark.quick
def test_a_set_from_two_cameras_joins_no_strangers():
    subjects = np.arange(360) // 6
    for others in (2, 30):
        assert not joined(from_another_camera(subjects, 1.5, 6 * (subjects < others)[:, None]), subjects)


@pytest.mark.quick
def test_a_training_set_changes_no_finding_within_the_set():
    people = np.r_[np.arange(120) // 6, [3] * 6, np.arange(126, 900) // 6, [5] * 6]
    subjects, is_own = np.arange(906) // 6, (np.arange(906) < 126) | (people == 5)
    values = np.where(is_own[:, None], from_another_camera(people, 1.5, 3), from_another_camera(people, 0.5))
    found = find_same_people(values, subjects, own=21)
    assert [pair for pair in found if pair.b < 21] == find_same_people(values[:126], subjects[:126])
    assert {pair[:2] for pair in found if pair.is_probable} == {(3, 20), (5, 150)}


@pytest.mark.quick
@pytest.mark.parametrize("strength", [0, 0.15, 0.3])
def test_weak_templates_join_nobody(strength):
    subjects = np.arange(800) // 4
    assert not joined(from_another_camera(subjects, strength), subjects)


@pytest.mark.quick
def test_three_names_of_one_person_in_a_small_set_are_all_found():
    people = np.r_[np.arange(48) // 6, [2] * 12]
    assert joined(from_another_camera(people, 1.5, 3), np.arange(60) // 6) == {(2, 8), (2, 9), (8, 9)}


@pytest.mark.quick
def test_an_image_that_leads_no_impostor_is_not_probably_mislabelled():
    subjects = np.arange(240) // 6
    values = from_another_camera(subjects, 1.5, 3)
    values[0], values[6] = np.full(128, 128**-0.5), values[12]  # like everyone, and like subject 2
    values[1:6] = from_another_camera(subjects[1:6], 3, 2)
    found = {each.row: each.is_probable for each in find_suspects(values, subjects)}
    assert found == {0: False, 6: True}


@pytest.mark.quick
def test_no_chain_is_joined_and_no_persons_two_ears():
    pairs = [(0, 1), (1, 2), (3, 4), (4, 5), (3, 5), (6, 7), (0, 8), (2, 8)]  # 8 is a training set's
    kept = to_join([SamePerson(*pair, 0.9, True) for pair in pairs], list("abcdefgg"))
    assert [pair[:2] for pair in kept if not pair.is_probable] == [(1, 2)] and len(kept) == len(pairs) - 1


def test_rotated_copies_are_listed_and_the_upright_one_stays(tmp_path):
    need_weights("timm/resnet18.a1_in1k")
    ears = photographs(tmp_path / "ears", 7, 4)
    poses = [(False, 90), (False, 180), (False, 270), (True, 90), (True, 180), (True, 270)]
    for number, (is_mirrored, rotation) in enumerate(poses, 1):
        image = Image.open(ears / f"00{number}/1.jpg")
        copy = (ImageOps.mirror(image) if is_mirrored else image).rotate(rotation, expand=True)
        copy.save(ears / f"00{number}/{'copy' if number > 1 else '0'}.jpg", quality=95)
    (training := tmp_path / "training/a").mkdir(parents=True)
    ImageOps.scale(Image.open(ears / "007/1.jpg").rotate(90, expand=True), 0.8).save(training / "leak.png")
    result = earsweep.audit(ears, against=training.parent, out=tmp_path / "audit")
    expected = {(f"00{n}/copy.jpg", *map(str, pose)) for n, pose in enumerate(poses[1:], 2)}
    expected.add(("001/1.jpg", "False", "270"))
    assert probable(result, "duplicates", "path_b", "mirrored", "rotation") == expected
    assert ("007/1.jpg", "a/leak.png") in probable(result, "overlap", "test", "training")
    kept = {path.partition("ears/")[2] for path in read_samples(result.out / "cleaned.csv").paths}
    assert {f"00{number}/1.jpg" for number in range(1, 7)} <= kept


@pytest.mark.parametrize("folder", ["ears", "ears.zip"])
def test_the_cleaned_manifest_reads_back_with_its_files_and_columns(folder, tmp_path):
    need_weights("timm/resnet18.a1_in1k")
    ears = photographs(tmp_path / "ears", 6, 9)
    rows = [("path", "subject", "person", "side", "x", "y", "mask", "note")]
    with zipfile.ZipFile(tmp_path / "ears.zip", "w") as archive:
        for file in sorted(ears.glob("*/*")):
            archive.write(file, name := f"{file.parent.name}/{file.name}")
            subject = "again" if name > "006/5" else file.parent.name
            person = "" if subject == "001" else f"p{subject}"
            for side, x in (("L", 10), ("R", 50)):
                rows.append((f"{folder}/{name}", subject, person, side, x, 9, f"masks/{name}", 'a, "b"'))
    with (tmp_path / "set.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    result = earsweep.audit(tmp_path / "set.csv", where="side=L", out=tmp_path / "a/b")
    again = earsweep.inspect(result.out / "cleaned.csv", strict=True)
    assert again.images == result.kept > 40
    columns = read_samples(result.out / "cleaned.csv").columns
    people = {("001", ""), *((f"00{n}", f"p00{n}") for n in range(2, 7))}
    assert set(zip(columns["subject"], columns["person"], strict=True)) == people
    assert set(zip(columns["x"], columns["note"], strict=True)) == {("10", 'a, "b"')}
    assert (result.out / columns["mask"][0]).resolve() == tmp_path / "masks/001/1.jpg"
