import numpy as np
import pytest
from PIL import Image

import earsweep
from earsweep import EarsweepError
from earsweep.data.reading import read_samples
from tests.support import metrics

EYES = {"L": 24, "R": 72}  # each side's x


@pytest.fixture
def manifests(tmp_path):
    """A manifest with two rows per photo, and one with the same rows on a copy of the photo per eye."""
    random = np.random.default_rng(0)
    shared, copied = (["path,subject,person,side,x,y,radius"] for _ in range(2))
    for person in range(6):
        face = random.integers(40, 215, (6, 12, 3)).repeat(8, 0).repeat(8, 1)
        for shot in range(3):
            photo = Image.fromarray((face + random.normal(0, 60, face.shape)).clip(0, 255).astype(np.uint8))
            for side, x in EYES.items():
                for lines, name in (shared, f"{person}-{shot}.png"), (copied, f"{person}-{shot}{side}.png"):
                    photo.save(tmp_path / name)
                    lines.append(f"{name},{person}{side},{person},{side},{x},24,6")
    for name, lines in ("shared.csv", shared), ("copied.csv", copied):
        (tmp_path / name).write_text("\n".join(lines))
    return tmp_path / "shared.csv", tmp_path / "copied.csv"


def test_a_sweep_equals_that_of_one_file_per_eye_and_resumes(manifests, job, tmp_path):
    shared, copied = (
        earsweep.sweep(m, **job | {"align": "eye", "out": tmp_path / m.stem}) for m in manifests
    )
    assert shared.images == 36
    np.testing.assert_array_equal(metrics(shared), metrics(copied))
    assert earsweep.sweep(manifests[0], **job | {"align": "eye", "out": shared.out}).rows_reused == len(
        shared.rows
    )
    assert "data:image/jpeg" in (shared.out / "pictures.html").read_text()

    (tmp_path / "pairs.txt").write_text("1 0-0.png#L 0-1.png#L\n0 0-0.png#L 0-0.png#R\n")
    (row, *_) = earsweep.sweep(manifests[0], **job, align="eye", protocol=tmp_path / "pairs.txt").rows
    assert (row.genuine, row.impostor) == (1, 1)


def test_warp_writes_a_picture_per_eye(manifests, tmp_path):
    shared, copied = (earsweep.warp(m, align="eye", out=tmp_path / m.stem).out for m in manifests)
    for side in EYES:
        assert (shared / f"0-0#{side}.png").read_bytes() == (copied / f"0-0{side}.png").read_bytes()


def test_an_encoder_gives_a_template_per_eye(manifests, tmp_path):
    model = {"model": "test_resnet", "random_weights": True, "size": 32, "layers": "layer2.0"}
    earsweep.fit(manifests[0], **model, align="eye", out=tmp_path / "encoder")
    for manifest in manifests:
        earsweep.embed(manifest, encoder=tmp_path / "encoder", out=manifest.with_suffix(".npz"))
    shared, copied = (np.load(manifest.with_suffix(".npz")) for manifest in manifests)
    assert shared["paths"][:2].tolist() == ["0-0.png#L", "0-0.png#R"]
    np.testing.assert_array_equal(shared["templates"], copied["templates"])


@pytest.mark.quick
def test_whole_photos_are_not_compared_with_themselves(manifests, job):
    with pytest.raises(EarsweepError, match=r"0-0\.png#L and 0-0\.png#R are one image.*--align eye"):
        earsweep.sweep(manifests[0], **job)
    assert earsweep.sweep(manifests[0], **job, where="side=L").images == 18
    assert not earsweep.inspect(manifests[0]).duplicates


@pytest.mark.quick
@pytest.mark.parametrize("centre", ["10.0,20", ",", "30,"])
def test_rows_without_centres_of_their_own_are_refused(tmp_path, centre):
    (tmp_path / "set.csv").write_text(f"path,subject,x,y\na.jpg,1,10,20\na.jpg,2,{centre}\n")
    with pytest.raises(EarsweepError, match=r"line 3: a\.jpg is on line 2 too"):
        read_samples(tmp_path / "set.csv")


@pytest.mark.quick
def test_eyes_without_sides_are_numbered(tmp_path):
    (tmp_path / "set.csv").write_text("path,subject,x,y\na.jpg,1,10,20\nb.jpg,1,10,20\n./a.jpg,2,30,20\n")
    samples = read_samples(tmp_path / "set.csv")
    assert samples.paths == ["a.jpg#1", "b.jpg", "a.jpg#2"] and samples.files[2] == tmp_path / "a.jpg"
