"""The fan, the maps and their fallbacks, read off canvases of a picture whose colours are its coordinates."""

from itertools import combinations

import numpy as np
import pytest
import torch
from joblib.externals.loky import get_reusable_executor
from PIL import Image
from scipy.spatial import ConvexHull

import earsweep
from earsweep import EarsweepError
from earsweep.alignment import geometry, outlines
from earsweep.alignment.geometry import ellipse, fan
from earsweep.alignment.landmarks import read_landmarks
from earsweep.imaging.image import UnusableImage
from tests.support import coordinates, load, oval, read_csv, save

SQUARE = [(20, 20), (70, 20), (70, 70), (20, 70)]


def plain_fan(region):
    """The definition, step by step, with SciPy's hull."""
    points = np.argwhere(region)[:, ::-1]
    ring = [tuple(point) for point in points[ConvexHull(points).vertices]]  # clockwise, since y points down
    top = ring.index(min(ring, key=lambda point: point[::-1]))
    ring = np.array(ring[top:] + ring[: top + 1], float)
    lengths, samples = np.linalg.norm(ring[1:] - ring[:-1], axis=1), []
    for step in range(200):
        left, edge = step / 200 * lengths.sum(), 0
        while left > lengths[edge]:
            left, edge = left - lengths[edge], edge + 1
        samples.append(ring[edge] + left / lengths[edge] * (ring[edge + 1] - ring[edge]))
    anchors = np.array([samples[int(12.5 * k)] for k in range(16)])
    ends = max(combinations(range(16), 2), key=lambda pair: np.linalg.norm(np.subtract(*anchors[list(pair)])))
    return np.vstack([anchors.mean(0), np.roll(anchors, -min(ends, key=lambda end: anchors[end, 1]), 0)])


def assert_corners(canvas, points, mirrored=False):
    seen = canvas[..., :2] / 2
    if mirrored:
        seen[..., 0] = 111 - seen[..., 0]
    for patch in range(16):
        top, left = patch // 4 * 28, patch % 4 * 28
        corners = seen[[top, top, top + 27, top + 27], [left, left + 27, left + 27, left]]
        np.testing.assert_allclose(corners, points[[0, *(1 + (patch + k) % 16 for k in range(3))]], atol=0.3)


def square():
    region = np.zeros((112, 112), bool)
    region[20:71, 20:71] = True
    return region


@pytest.fixture
def scene(tmp_path):
    """Warps the picture, with a mask and landmarks if given. A second image always has sound ones."""

    def warp(mask=None, landmarks=None, **settings):
        for name in ("a/1", "b/2"):
            save(tmp_path / "data" / f"{name}.png", coordinates())
        if mask is not None:
            settings["masks"] = save(tmp_path / "masks/b/2.png", oval()).parent.parent
            if isinstance(mask, np.ndarray | Image.Image):
                (tmp_path / "masks/a").mkdir(exist_ok=True)
                (mask if isinstance(mask, Image.Image) else Image.fromarray(mask)).save(
                    tmp_path / "masks/a/1.png"
                )
        if landmarks is not None:
            settings["landmarks"] = tmp_path / "marks"
            for name, points in (("a/1", landmarks), ("b/2", SQUARE)):
                (tmp_path / "marks" / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / "marks" / f"{name}.txt").write_text("".join(f"{x} {y}\n" for x, y in points))
        result = earsweep.warp(tmp_path / "data", out=tmp_path / "out", **settings)
        file = tmp_path / "out/a/1.png"
        return result, load(file) if file.exists() else None

    return warp


@pytest.mark.parametrize("turn", [0.3, -0.5, 1.2])
def test_every_patch_has_its_corners_where_the_method_puts_them(scene, device, turn):
    speckled = oval(turn=turn)
    speckled[2:5, 105:108] = True
    result, canvas = scene(speckled, device=device)
    assert canvas.shape == (112, 112, 3) and not result.fallbacks
    assert_corners(canvas, plain_fan(oval(turn=turn)))
    np.testing.assert_allclose(
        np.load(result.out / "fans.npz")["fan"][0], plain_fan(oval(turn=turn)), atol=1e-4
    )
    assert Image.open(result.out / "contact-sheet.jpg").width > 2 * 4 * 112


def painted(background):
    image = Image.fromarray((oval() != background).astype(np.uint8)).convert("P")
    image.putpalette([128, 0, 0, 0, 0, 0] if background else [0, 0, 0, 128, 0, 0])
    return image


@pytest.mark.parametrize(
    "mask",
    [
        oval().astype(np.uint8),
        oval().astype(np.uint16) * 256,
        np.dstack([oval() * 0, oval() * 0, oval()]).astype(np.uint8),
        np.dstack([oval() * 255] * 3 + [np.full((112, 112), 255)]).astype(np.uint8),
        np.dstack([np.full((112, 112), 9)] * 3 + [oval() * 255]).astype(np.uint8),
        painted(0),
        painted(1),
    ],
    ids=["ones", "16-bit", "dark-blue", "opaque", "cut-out", "palette", "palette-reversed"],
)
def test_a_mask_reads_the_same_however_it_was_saved(scene, mask):
    assert_corners(scene(mask)[1], plain_fan(oval()))


def test_a_mask_of_another_size_is_stretched_and_listed(scene):
    result, canvas = scene(np.kron(oval(), np.ones((2, 3), bool)))
    assert_corners(canvas, plain_fan(oval()))
    assert result.fallbacks == [("a/1.png", "the mask is 336 x 224 and the image 112 x 112: stretched")]


@pytest.mark.parametrize(
    ("kind", "region"),
    [
        ("segmentation", oval()),
        ("landmark", square()),
        ("union", oval() | square()),
        ("intersection", oval() & square()),
        (None, oval() | square()),
    ],
)
def test_the_four_maps(scene, kind, region):
    assert_corners(scene(oval(), [*SQUARE, (40, 40)], map=kind)[1], fan(region))


def test_the_baseline_is_black_outside_the_mask_and_unwarped(scene):
    np.testing.assert_array_equal(scene(oval(), SQUARE, align="mask")[1], coordinates() * oval()[..., None])


FAR = [(0, 0), (12, 0), (12, 12), (0, 12)]


@pytest.mark.parametrize(
    ("mask", "landmarks", "kind", "region", "reason"),
    [
        (oval() & False, None, None, ellipse(), "the mask is empty: used the ellipse"),
        (np.eye(112, dtype=bool), None, None, ellipse(), "the mask has no inside: used the ellipse"),
        (None, SQUARE[:2], None, ellipse(), "the landmark map has no inside: used the ellipse"),
        (
            None,
            [(1, 1), (5, 5), (90, 90)],
            None,
            ellipse(),
            "the landmark map has no inside: used the ellipse",
        ),
        (oval(), [], "intersection", oval(), "the landmark map is empty: used the mask"),
        (oval(), FAR, "intersection", oval(), "the intersection is empty or has no inside: used the union"),
    ],
)
def test_a_map_without_a_shape_falls_back_and_is_listed(scene, mask, landmarks, kind, region, reason):
    result, canvas = scene(mask, landmarks, map=kind)
    assert_corners(canvas, fan(region))
    assert read_csv(result.out / "fallbacks.csv") == [{"path": "a/1.png", "reason": reason}]


def test_a_missing_mask_or_a_faulty_landmark_file_is_a_listed_skip(scene):
    result, canvas = scene("missing")
    assert canvas is None and result.skipped == [("a/1.png", "mask 1.png: No such file or directory")]
    assert_corners(load(result.out / "b/2.png"), plain_fan(oval()))
    result, _ = scene(None, [*SQUARE, ("nan", 3)], overwrite=True)
    assert result.skipped == [("a/1.png", "landmarks 1.txt, line 5: expected x and y")]
    with pytest.raises(EarsweepError, match="line 5"):
        scene(None, [*SQUARE, ("nan", 3)], overwrite=True, strict=True)


@pytest.mark.parametrize(
    "text",
    [
        "1.5 2\n30 4\n",
        "Ear 7\nY,X\n2,1.5\n4,30\n",
        "version: 1\nn_points: 2\n{\n1.5 2\n30 4\n}\n",
        "\ufeffx;y\r\n1,5;2\r\n;\r\n30;4",
        "2\n1.5, 2\n30,4 # lobe\n",
        '"1.5","2"\n3e1\t4\n',
    ],
)
def test_landmarks_read_the_same_however_they_were_saved(tmp_path, text):
    (tmp_path / "a.txt").write_bytes(text.encode())
    assert read_landmarks(tmp_path / "a.txt").tolist() == [[1.5, 2], [30, 4]]


@pytest.mark.parametrize(
    "text",
    ["no ear found", "n/a 2\n3 4", "#N/A,2\n3,4", ",2\n3,4", "1 2 0.9\n3 4 0.9", "n_points: 3\n{\n1 2"],
)
def test_no_landmark_is_dropped_in_silence(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(UnusableImage, match=r"expected x and y|but it says"):
        read_landmarks(tmp_path / "a.txt")


def test_a_manifest_gives_masks_and_sides_and_an_image_is_mirrored_with_its_map(tmp_path):
    save(tmp_path / "set/m.png", oval())
    for name in "ab":
        save(tmp_path / f"{name}.png", coordinates())
    (tmp_path / "set/set.csv").write_text(
        "path,subject,side,mask\n../a.png,1,Left,m.png\n../b.png,1,r,m.png\n"
    )
    out = earsweep.warp(tmp_path / "set/set.csv", orient="labels", out=tmp_path / "out").out
    assert_corners(load(out / "a.png"), plain_fan(oval()))
    assert_corners(load(out / "b.png"), plain_fan(oval()[:, ::-1]), mirrored=True)


class Corners(torch.nn.Module):
    def __init__(self, form):
        super().__init__()
        points, heat = torch.tensor(SQUARE), torch.zeros(4, 112, 112)
        heat[range(4), points[:, 1], points[:, 0]] = 1
        self.register_buffer(
            "answer", {"fractions": (points + 0.5) / 112, "pixels": points * 1.0, "heat": heat}[form]
        )

    def forward(self, images):
        return torch.stack([self.answer for _ in range(len(images))])


@pytest.mark.parametrize("form", ["fractions", "pixels", "heat"])
def test_landmarks_come_from_the_users_model(tmp_path, form):
    save(tmp_path / "data/1.png", coordinates())
    torch.jit.script(Corners(form)).save(tmp_path / "marks.pt")
    out = earsweep.warp(
        tmp_path / "data", landmarks=tmp_path / "marks.pt", input_size=112, out=tmp_path / "out"
    ).out
    assert_corners(load(out / "1.png"), fan(square()))


def test_warp_resumes_refuses_changed_masks_and_never_replaces_images(scene, tmp_path):
    scene(oval())
    (tmp_path / "out/a/1.png").write_bytes(b"")
    result, canvas = scene(oval())
    assert result.images_reused == 1 and canvas.any()
    with pytest.raises(EarsweepError, match="the masks changed"):
        scene(square())
    assert_corners(scene(square(), overwrite=True)[1], fan(square()))
    for out in ("data", "masks"):
        with pytest.raises(EarsweepError, match="is a file of yours"):
            earsweep.warp(tmp_path / "data", masks=tmp_path / "masks", out=tmp_path / out, overwrite=True)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"map": "union"}, "needs landmarks"),
        ({"masks": "nowhere"}, "no image's mask file exists"),
        ({"masks": "nowhere", "align": "resize"}, "--masks has no use"),
        ({"landmarks": "nowhere"}, "no such file or folder"),
        ({"orient": "labels"}, "no column `side`"),
        ({"align": "eye"}, "no column `x`"),
        ({"segmenter": "nowhere.onnx"}, "no such file"),
    ],
)
def test_flags_that_cannot_be_met_are_refused(own_ears, tmp_path, settings, cause):
    with pytest.raises(EarsweepError, match=cause):
        earsweep.warp(own_ears, out=tmp_path / "out", **settings)


def test_two_images_that_would_share_a_canvas_are_refused(own_ears, tmp_path):
    save(own_ears / "001" / "1.png", coordinates())
    with pytest.raises(EarsweepError, match=r"would share 001/1\.png"):
        earsweep.warp(own_ears, align="resize", out=tmp_path / "out")


def test_processes_give_the_canvases_and_the_faults_that_one_process_gives(
    own_ears, tmp_path, monkeypatch, tune
):
    monkeypatch.chdir(tmp_path)
    for number, file in enumerate(sorted(own_ears.glob("*/*"))):
        mask = oval(*Image.open(file).size, turn=number / 10) & (number != 3)
        save(tmp_path / "masks" / file.relative_to(own_ears).with_suffix(".png"), mask)
    (tmp_path / "masks/002/2.png").write_text("?")
    tune(DECODE_BATCH=5)
    alone = earsweep.warp("ears", masks="masks", out="alone")

    tune(MIN_IMAGES_FOR_PROCESSES=12)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(outlines.Maps, "make", None)  # in this process
    spread = earsweep.warp("ears", masks="masks", out="spread")
    get_reusable_executor().shutdown()
    assert (spread.skipped, spread.fallbacks) == (alone.skipped, alone.fallbacks)
    assert len(alone.skipped) == len(alone.fallbacks) == 1
    np.testing.assert_array_equal(*(np.load(each.out / "fans.npz")["fan"] for each in (spread, alone)))
    np.testing.assert_array_equal(load(spread.out / "004/3.png"), load(alone.out / "004/3.png"))


def test_fans_of_a_batch_are_those_of_each_hull_alone():
    regions = [oval(turn=turn, radii=(0.05 + turn / 9, 0.4)) for turn in (0, 0.7, 1.6, 2.9)]
    regions.append(np.ones((9, 9), bool))  # a hull of four vertices
    together = geometry.fans([geometry.hull(region) for region in regions])
    np.testing.assert_array_equal(together, [geometry.fan(region) for region in regions])


@pytest.mark.parametrize("degrees", [-25, 0, 12, 30])
def test_the_axis_fan_turns_with_the_ear_in_a_tall_image(tmp_path, degrees):
    angle = np.radians(degrees)
    y, x = np.mgrid[:240, :160] - np.array([119.5, 79.5])[:, None, None]
    across, along = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    save(tmp_path / "ears/a/1.png", coordinates(160, 240))
    save(tmp_path / "masks/a/1.png", (across / 55) ** 2 + (along / 90) ** 2 <= 1)
    earsweep.warp(tmp_path / "ears", masks=tmp_path / "masks", align="axis-fan", out=tmp_path / "out")
    (fan,) = np.load(tmp_path / "out/fans.npz")["fan"]
    right, down = (fan[1] - fan[0]) * (160, 240) / 112
    assert (right, down) == pytest.approx((90 * np.sin(angle), -90 * np.cos(angle)), abs=4)
    assert fan[5, 0] > fan[0, 0]  # clockwise
