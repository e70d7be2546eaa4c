"""`locate` around stand-ins for its networks, which see a red patch as an ear and a green one as an eye."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from scipy import ndimage

import earsweep
from earsweep import EarsweepError
from earsweep.data.reading import read_samples
from earsweep.locating import locator
from earsweep.locating.heads import EAR, EYE
from earsweep.locating.locator import Detection
from earsweep.locating.people import people
from tests.support import call, load, read_csv


def patches(pixels):
    """Detects as a head does. The half with more blue is the one that faces the rest of the head."""
    count = pixels.shape[1] // 14
    maps = torch.full((len(pixels), 2, 6, count, count), -20.0)
    for image, own in zip(pixels.numpy(), maps, strict=True):
        for kind in (EAR, EYE):
            for rows, columns in ndimage.find_objects(ndimage.label(image[..., kind] > 127)[0]):
                blue = image[rows, columns, 2].mean(0)
                side = blue[: len(blue) // 2].mean() - blue[len(blue) // 2 :].mean()
                box = np.array([columns.start + columns.stop, rows.start + rows.stop]) / 2
                box = np.r_[box, columns.stop - columns.start, rows.stop - rows.start] / len(image)
                own[kind, :, int(box[1] * count), int(box[0] * count)] = torch.tensor([2, *box, side])
    return maps


@pytest.fixture(autouse=True)
def searched(monkeypatch):
    """Counts the photographs that the first look sees."""
    seen = []

    class Heads(torch.nn.Module):
        load = classmethod(lambda cls: cls())
        whole = staticmethod(lambda pixels: seen.append(len(pixels)) or patches(pixels))
        close_up = staticmethod(patches)

    monkeypatch.setattr(locator, "Backbone", lambda *_: torch.nn.Identity())
    monkeypatch.setattr(locator, "Heads", Heads)
    return seen


def head(x, y, unit, ears="RL"):
    """Returns the boxes of a head that faces the camera, by kind and side."""
    parts = {(EYE, "R"): (-0.5, 0.56, 0.56), (EYE, "L"): (0.5, 0.56, 0.56)}
    parts |= {(EAR, side): (1.35 if side == "L" else -1.35, 0.4, 1) for side in ears}
    return {
        key: tuple(
            round(v)
            for v in (x + (at - w / 2) * unit, y - h * unit / 2, x + (at + w / 2) * unit, y + h * unit / 2)
        )
        for key, (at, w, h) in parts.items()
    }


def photograph(path, *heads, size=(900, 500)):
    image = Image.new("RGB", size)
    for (kind, side), (left, top, right, bottom) in (part for each in heads for part in each.items()):
        colour, middle = ((255, 0), (0, 255))[kind], (left + right) // 2
        halves = [(left, top, middle - 1, bottom - 1), (middle, top, right - 1, bottom - 1)]
        for half, blue in zip(halves, (200, 0) if side == "L" else (0, 200), strict=True):
            ImageDraw.Draw(image).rectangle(half, (*colour, blue))
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return path


@pytest.fixture(autouse=True)
def _another_person(tmp_path):
    """A lone folder would only wrap the set, and name no subject."""
    (tmp_path / "photos/zoe").mkdir(parents=True)
    (tmp_path / "photos/zoe/empty.png").touch()


def boxes(lines):
    return [[int(line[name]) for name in ("left", "top", "right", "bottom")] for line in lines]


@pytest.mark.parametrize("size", [(900, 500), (500, 1400), (2600, 1700)])
def test_boxes_are_in_the_photographs_pixels_with_their_sides(tmp_path, size):
    drawn = head(250, 300, 100)
    photograph(tmp_path / "photos/anna/1.png", drawn, size=size)
    lines = read_csv(earsweep.locate(tmp_path / "photos", out=tmp_path / "ears").manifest)
    assert list(lines[0]) == ["path", "subject", "left", "top", "right", "bottom", "side", "confidence"]
    assert [(line["subject"], line["side"]) for line in lines] == [("anna", "R"), ("anna", "L")]
    np.testing.assert_allclose(boxes(lines), [drawn[EAR, "R"], drawn[EAR, "L"]], atol=1)
    wider = read_csv(earsweep.locate(tmp_path / "photos", margin=0.1, out=tmp_path / "wider").manifest)
    np.testing.assert_allclose(np.subtract(boxes(wider), boxes(lines)), [[-4, -10, 4, 10]] * 2, atol=1)
    out = earsweep.warp(tmp_path / "ears/manifest.csv", align="resize", out=tmp_path / "crops").out
    right, left = (load(out / f"photos/anna/1#{side}.png") for side in "RL")
    assert right[..., 0].mean() > 235 and abs(right - left).mean() < 8  # mirrored to face one way


def test_each_eye_is_a_subject_and_ready_for_the_eye_crop(tmp_path):
    photograph(tmp_path / "photos/anna/1.png", head(400, 200, 150))
    manifest = earsweep.locate(tmp_path / "photos", find="eyes", out=tmp_path / "eyes").manifest
    lines = read_csv(manifest)
    labels = [(line["subject"], line["person"], line["side"]) for line in lines]
    assert labels == [("anna-R", "anna", "R"), ("anna-L", "anna", "L")]
    found = [[float(line[name]) for name in ("x", "y", "radius")] for line in lines]
    np.testing.assert_allclose(found, [[324.5, 199.5, 14], [474.5, 199.5, 14]], atol=0.5)
    assert earsweep.warp(manifest, align="eye", out=tmp_path / "crops").images == 2


def test_a_label_goes_to_the_largest_person_only(tmp_path):
    large, small = head(600, 250, 110), head(200, 250, 70)
    photograph(tmp_path / "photos/anna/both.png", small, large)
    photograph(tmp_path / "photos/anna/hidden.png", small, head(600, 250, 110, ears=""))
    photograph(tmp_path / "photos/anna/nobody.png")
    printed = call("locate", tmp_path / "photos", "--find", "ears", "--out", tmp_path / "ears").stdout
    assert "2 ears in 3 photographs" in printed and "4 more are of other people" in printed
    ours, others, skipped = (
        read_csv(tmp_path / f"ears/{name}.csv") for name in ("manifest", "others", "skipped")
    )
    np.testing.assert_allclose(boxes(ours), [large[EAR, "R"], large[EAR, "L"]], atol=1)
    np.testing.assert_allclose(boxes(others), [small[EAR, "R"], small[EAR, "L"]] * 2, atol=1)
    assert "subject" not in others[0]
    reasons = [line["reason"] for line in skipped]
    assert reasons == ["the largest person shows no ear", "no ear was found", "empty file"]
    assert Image.open(tmp_path / "ears/contact-sheet.jpg").width > 800


def test_without_labels_everybody_is_kept(tmp_path):
    photo = photograph(tmp_path / "party.png", head(200, 250, 70), head(600, 250, 110))
    found = earsweep.locate(photo, find="eyes", out=tmp_path / "eyes")
    samples = read_samples(found.manifest, False)
    assert (found.found, found.others, samples.has_subjects) == (4, 0, False)
    assert samples.columns["person"] == ["party.png 1"] * 2 + ["party.png 2"] * 2


def test_a_manifests_box_is_searched_and_its_columns_are_kept(tmp_path):
    small = head(200, 250, 70)
    photograph(tmp_path / "party.png", small, head(600, 250, 110))
    (tmp_path / "m.csv").write_text("path,subject,session,x1,y1,x2,y2\nparty.png,ben,2,60,100,360,400\n")
    lines = read_csv(earsweep.locate(tmp_path / "m.csv", out=tmp_path / "ears").manifest)
    np.testing.assert_allclose(boxes(lines), [small[EAR, "R"], small[EAR, "L"]], atol=1)
    assert {(line["path"], line["subject"], line["session"]) for line in lines} == {
        ("./../party.png", "ben", "2")
    }


def test_a_label_of_one_side_or_of_nobody_is_not_spread(tmp_path):
    for name in "ab":
        photograph(tmp_path / f"{name}.png", head(200, 250, 70))
    (tmp_path / "m.csv").write_text("path,subject,person,side\na.png,ben-L,ben,left\nb.png,unknown,,\n")
    for find in ("ears", "eyes"):
        found = earsweep.locate(tmp_path / "m.csv", find=find, out=tmp_path / find)
        assert [(line["subject"], line["side"]) for line in read_csv(found.manifest)] == [("ben-L", "L")]
        assert found.skipped == [("b.png", "has no subject")]


def test_a_search_resumes_and_serves_another_confidence(tmp_path, searched):
    for number in range(18):
        photograph(tmp_path / f"photos/anna/{number}.png", head(100 + number, 80, 40), size=(240, 160))
    job = {"data": tmp_path / "photos", "out": tmp_path / "ears"}
    manifest = earsweep.locate(**job).manifest.read_bytes()
    (tmp_path / "ears/.detections/1.json").write_text("{")
    searched.clear()
    again = earsweep.locate(**job)
    assert (sum(searched), again.images_reused, again.manifest.read_bytes()) == (2, 16, manifest)
    strict = earsweep.locate(**job, min_confidence=0.95)
    assert (sum(searched), strict.found, len(strict.skipped)) == (2, 0, 19)
    with pytest.raises(EarsweepError, match="find was ears, now eyes"):
        earsweep.locate(**job, find="eyes")


def ear(x, side, height=100):
    return Detection(EAR, x, 0, height / 2, height, side == "L", 0.9)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("found", "groups"),
    [
        ([ear(0, "R"), ear(270, "L", 80)], [[0, 270]]),
        ([ear(0, "R"), ear(270, "L"), ear(330, "R", 90), ear(570, "L", 90)], [[0, 270], [330, 570]]),
        ([ear(0, "R", 90), ear(480, "L")], [[480], [0]]),  # two profiles face each other
        ([ear(0, "L"), ear(200, "R", 90)], [[0], [200]]),  # back to back
        ([ear(0, "R"), ear(150, "R", 90)], [[0], [150]]),  # in a queue
        ([ear(0, "R"), ear(200, "L", 40)], [[0], [200]]),  # one stands far behind
    ],
)
def test_two_ears_are_one_persons_only_if_they_lie_as_on_a_head(found, groups):
    assert [[each.x for each in person] for person in people(found, EAR)] == groups
