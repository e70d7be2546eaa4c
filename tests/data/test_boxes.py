"""A box gives what the same crop gives when it is cut beforehand."""

import base64
import io
import json
import re

import numpy as np
import pytest
from PIL import Image

import earsweep
from earsweep import EarsweepError
from earsweep.data.reading import read_data, read_samples
from earsweep.data.synthetic import draw_ear
from earsweep.settings.shared import DataSettings
from earsweep.store.templates import read_templates
from tests.support import SMALL_FIT, TinyNet, coordinates, load, metrics, oval, read_csv, save

SIZE = (300, 200)
BOXES = {"R": (20, 30, 110, 160), "L": (180, 50, 262, 170)}
MODEL = {"model": TinyNet(), "size": 32, "layers": "act#2", "dtype": "fp32", "device": "cpu"}
RESIZE = {"align": "resize", "orient": "none", "device": "cpu"}


def write(path, *lines):
    path.write_text("\n".join(lines) + "\n")
    return path


@pytest.fixture
def manifest(tmp_path):
    """Writes photographs with two ears each, and their crops, and returns the manifest with boxes."""
    lines = []
    for subject, shot in np.ndindex(4, 2):
        photo = Image.fromarray(np.random.default_rng(shot).integers(256, size=(*SIZE[::-1], 3), dtype="u1"))
        for side, box in BOXES.items():
            ear = draw_ear(subject, 2 * shot + (side == "L"))
            photo.paste(ear.resize((box[2] - box[0], box[3] - box[1])), box)
            lines.append(f"photos/{subject}/{shot}.jpg,{subject},{side},{','.join(map(str, box))}")
        file = save(tmp_path / f"photos/{subject}/{shot}.jpg", np.asarray(photo))
        for side, box in BOXES.items():
            save(tmp_path / f"crops/{subject}/{shot}{side}.png", np.asarray(Image.open(file).crop(box)))
    crops = [re.sub(r"photos/(./.).jpg,(.),(.).*", r"crops/\1\3.png,\2,\3", line) for line in lines]
    write(tmp_path / "crops.csv", "path,subject,side", *crops)
    return write(tmp_path / "boxes.csv", "path,subject,side,left,top,right,bottom", *lines)


def templates(data, out, **settings):
    return read_templates(earsweep.embed(data, out=out, **MODEL | settings).out)


@pytest.mark.parametrize("decoder", ["pillow", "dali"])
def test_templates_of_boxes_are_those_of_crops(manifest, tmp_path, decoder):
    if decoder == "dali":
        pytest.importorskip("nvidia.dali")
    boxed, cut = (
        templates(data, tmp_path / f"{data.stem}.npz", decoder=decoder)
        for data in (manifest, tmp_path / "crops.csv")
    )
    assert list(boxed.paths[:2]) == ["photos/0/0.jpg#R", "photos/0/0.jpg#L"]
    np.testing.assert_allclose(boxed.templates, cut.templates, atol=1e-6)
    assert np.ptp(boxed.templates, axis=0).max() > 0.01


@pytest.mark.parametrize("decoder", ["pillow", "dali"])
@pytest.mark.parametrize("box", [(10.4, 20.6, 60.2, 79.9), (-10, -5, 50, 70), (30, 40, 90, 115)])
def test_a_box_is_in_the_upright_image_and_crops_as_pillow_does(tmp_path, decoder, box):
    if decoder == "dali":
        pytest.importorskip("nvidia.dali")
    upright, exif = Image.fromarray(coordinates(80, 110)), Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save(tmp_path / "a.jpg", exif=exif, quality=100, subsampling=0)
    manifest = write(tmp_path / "m.csv", "path,x1,y1,x2,y2", "a.jpg," + ",".join(map(str, box)))
    out = earsweep.warp(manifest, out=tmp_path / "out", decoder=decoder, **RESIZE).out
    assert abs(load(out / "a.png") - upright.crop(box).resize((112, 112), Image.BILINEAR)).max() <= 4


def test_a_sweep_measures_and_pictures_the_crops(manifest, tmp_path, job):
    boxed = earsweep.sweep(manifest, layers="act", **job)
    cut = earsweep.sweep(tmp_path / "crops.csv", layers="act", **job | {"out": tmp_path / "cut"})
    np.testing.assert_array_equal(metrics(boxed), metrics(cut))
    assert pictures(boxed.out) == pictures(cut.out) != set()


def pictures(out):
    found = re.findall(r"data:image/jpeg;base64,([\w+/=]+)", (out / "pictures.html").read_text())
    return {Image.open(io.BytesIO(base64.b64decode(each))).tobytes() for each in found}


def test_an_evaluation_pictures_the_crops(manifest, tmp_path):
    encoder = earsweep.fit(manifest, out=tmp_path / "encoder", **SMALL_FIT).out
    found = []
    for data in (manifest, tmp_path / "crops.csv"):
        file = earsweep.embed(data, encoder=encoder, out=tmp_path / f"{data.stem}.npz").out
        earsweep.evaluate(file, include_training=True, out=tmp_path / f"{data.stem}-out")
        found.append(pictures(tmp_path / f"{data.stem}-out"))
    assert found[0] == found[1] != set()


def test_inspect_and_audit_see_the_crops(manifest, tmp_path):
    found = earsweep.inspect(manifest)
    assert (found.images, found.width["least"], found.width["most"]) == (16, 82, 90)
    audits = [
        earsweep.audit(data, random_weights=True, out=tmp_path / f"audit-{data.stem}").out
        for data in (manifest, tmp_path / "crops.csv")
    ]
    boxed, cut = (read_samples(out / "cleaned.csv") for out in audits)
    assert boxed.has_boxes and boxed.columns["side"] == cut.columns["side"]


def test_a_moved_box_is_embedded_anew_and_stops_a_resumed_sweep(manifest, tmp_path, job):
    before = templates(manifest, tmp_path / "t.npz").templates
    earsweep.sweep(manifest, layers="act", **job)
    manifest.write_text(manifest.read_text().replace("20,30,110,160", "25,30,110,160", 1))
    assert earsweep.embed(manifest, out=tmp_path / "t.npz", update=True, **MODEL).images_reused == 15
    changed = (read_templates(tmp_path / "t.npz").templates != before).any(1)
    assert changed.tolist() == [True] + [False] * 15
    with pytest.raises(EarsweepError, match="the images changed"):
        earsweep.sweep(manifest, layers="act", **job)


@pytest.mark.parametrize("drawn_on", ["photograph", "half-size photograph", "crop"])
def test_a_mask_is_cropped_with_its_photograph(manifest, tmp_path, drawn_on):
    for file in tmp_path.glob("photos/*/*"):
        whole, name = Image.new("1", SIZE), f"{file.parent.name}/{file.stem}"
        for side, box in BOXES.items():
            mask = oval(box[2] - box[0], box[3] - box[1], turn=0.3 if side == "L" else -0.2)
            whole.paste(Image.fromarray(mask), box)
            save(tmp_path / f"masks/crops/{name}{side}.png", mask)
            if drawn_on == "crop":
                save(tmp_path / f"masks/photos/{name}#{side}.png", mask)
        if drawn_on != "crop":
            save(
                tmp_path / f"masks/photos/{name}.png",
                np.asarray(whole.resize((150, 100)) if "half" in drawn_on else whole),
            )
    boxed, cut = (
        earsweep.warp(data, masks=tmp_path / "masks", align="mask", out=tmp_path / f"{data.stem}-out")
        for data in (manifest, tmp_path / "crops.csv")
    )
    assert not boxed.skipped and not boxed.fallbacks
    for side in BOXES:
        differing = (
            load(boxed.out / f"photos/3/1#{side}.png") != load(cut.out / f"crops/3/1{side}.png")
        ).mean()
        assert differing <= (0.03 if "half" in drawn_on else 0)


@pytest.mark.parametrize("as_fractions", [False, True])
def test_landmarks_are_cropped_with_their_photograph(manifest, tmp_path, as_fractions):
    points = np.array([[10, 12], [70, 8], [75, 100], [40, 115], [8, 90]])
    for file in tmp_path.glob("photos/*/*"):
        for side, box in BOXES.items():
            moved = (points + box[:2] + 0.5) / SIZE if as_fractions else points + box[:2]
            for name, own in (
                (f"photos/{file.parent.name}/{file.stem}#", moved),
                (f"crops/{file.parent.name}/{file.stem}", points),
            ):
                (target := tmp_path / f"points/{name}{side}.txt").parent.mkdir(parents=True, exist_ok=True)
                np.savetxt(target, own)
    (tmp_path / "points/photos/0/0#L.txt").write_bytes((tmp_path / "points/photos/0/0#R.txt").read_bytes())
    boxed, cut = (
        earsweep.warp(data, landmarks=tmp_path / "points", out=tmp_path / f"{data.stem}-out")
        for data in (manifest, tmp_path / "crops.csv")
    )
    assert abs(load(boxed.out / "photos/3/1#L.png") - load(cut.out / "crops/3/1L.png")).max() <= 1
    ((path, reason),) = boxed.skipped
    assert path == "photos/0/0.jpg#L" and "outside the box 180 50 262 170" in reason


def test_an_eye_inside_a_box_is_in_the_photographs_pixels(tmp_path):
    save(tmp_path / "a.png", coordinates(120, 120))
    plain = write(tmp_path / "plain.csv", "path,x,y,radius", "a.png,70,60,5")
    boxed = write(
        tmp_path / "boxed.csv", "path,x,y,radius,left,top,right,bottom", "a.png,70,60,5,30,20,110,100"
    )
    crops = [load(earsweep.warp(m, align="eye", out=tmp_path / m.stem).out / "a.png") for m in (plain, boxed)]
    assert abs(crops[0] - crops[1]).max() <= 1


@pytest.mark.quick
@pytest.mark.parametrize(
    "lines",
    [
        ("path,xmin,ymin,xmax,ymax,width,height", "a.png,10,20,40,60,640,480"),
        ("path,x1,y1,x2,y2", "a.png,10.000,20.000,40.000,60.000", "b.png,10.000,20.000,140.000,160.000"),
        ("path,left,top,width,height", "a.png,10,20,30,40"),
        ("Path;X1;Y1;X2;Y2", "a.png;10,0;20,0;40,0;60,0"),
        ("path,left,top,right,bottom,width,height", "a.png,10,20,40,60,640,480"),
    ],
)
def test_a_box_reads_alike_under_its_usual_names(tmp_path, lines):
    assert read_samples(write(tmp_path / "m.csv", *lines), False).box(0) == (10, 20, 40, 60, ())


@pytest.mark.quick
@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (("path,x,y,w,h", "a.png,1,2,30,40"), "may be a box"),
        (("path,x1,y1,x2,y2", 'a.png,"1,045",2,"1,210",40.5'), "`1,045` may be in thousands"),
        (("path;x;y;radius", "a.png;1.045;300;20,5"), "`1.045` may be in thousands"),
        (("path,bbox", 'a.png,"[1,2,30,40]"'), "may be a box"),
        (("path,left,top,right", "a.png,1,2,30"), "no `bottom`"),
        (("path,x1,y1,x2,y2", "a.png,50,60,30,40"), "line 2.*may be a size"),
        (("path,x1,y1,x2,y2", "a.png,0.1,0.2,0.5,0.9"), "line 2.*fractions"),
        (("path,x1,y1,x2,y2", "a.png,1,2,30,40", "b.png,1,2,,40"), "line 3.*not four numbers"),
        (("path,x1,y1,x2,y2", "a.png,1,2,30,40", "a.png,1,2,30,40"), "compared with itself"),
        (("path,x1,y1,x2,y2,left,top,right,bottom", "a.png,1,2,30,40,1,2,30,40"), "two boxes"),
        (("path,x1,y1,x2,y2", "a.png,0,0,0,0"), "no line has a box"),
    ],
)
def test_a_box_that_cannot_be_right_is_refused(tmp_path, lines, message):
    with pytest.raises(EarsweepError, match=message):
        read_samples(write(tmp_path / "m.csv", *lines), False)


def test_a_line_with_no_box_or_one_outside_its_image_is_skipped(tmp_path):
    for name in "abcd":
        save(tmp_path / f"{name}.png", coordinates(80, 110))
    lines = "a.png,1,2,30,40", "b.png,,,,", "c.png,NaN,NaN,NaN,NaN", "d.png,70,100,170,200"
    found = earsweep.warp(
        write(tmp_path / "m.csv", "path,x1,y1,x2,y2", *lines), out=tmp_path / "out", **RESIZE
    )
    assert found.images == 1 and len(read_csv(found.out / "skipped.csv")) == 3
    assert [reason[:7] for _, reason in found.skipped] == ["no box", "no box", "its box"]


def coco(folder, names, size=SIZE):
    scale = size[0] / SIZE[0]
    boxes = [("face", (0, 0, 290, 190)), ("right_ear", BOXES["R"]), ("Left Ear", BOXES["L"])]
    content = {
        "images": [
            {"id": i, "file_name": f"images\\{n}", "width": size[0], "height": size[1]}
            for i, n in enumerate(names)
        ],
        "categories": [{"id": number, "name": label} for number, (label, _) in enumerate(boxes)],
        "annotations": [
            {"image_id": i, "category_id": number, "bbox": [scale * v for v in (x, y, right - x, bottom - y)]}
            for i in range(len(names))
            for number, (_, (x, y, right, bottom)) in enumerate(boxes)
        ],
    }
    return write(folder / "coco.json", json.dumps(content))


def labelme(folder, names):
    (left, top, right, bottom), other = BOXES.values()
    shapes = [
        {"label": "ear", "shape_type": "rectangle", "points": [[right, top], [left, bottom]]},
        {"label": "ear", "shape_type": "polygon", "points": [other[:2], [other[2], 60], [200, other[3]]]},
        {"label": "ear", "shape_type": "point", "points": [[5, 5]]},
    ]
    for name in names:
        content = {"shapes": shapes, "imageWidth": SIZE[0], "imageHeight": SIZE[1]}
        write((folder / "photos" / name).with_suffix(".json"), json.dumps(content))
    return folder / "photos"


def yolo(folder, names, form="{} {} {} {}"):
    lines = []
    for box in BOXES.values():
        left, top, right, bottom = np.divide(box, SIZE * 2)
        values = (left + right) / 2, (top + bottom) / 2, right - left, bottom - top
        lines.append("0 " + form.format(*values, left=left, top=top, right=right, bottom=bottom))
    for name in names:
        (file := (folder / "labels" / name).with_suffix(".txt")).parent.mkdir(parents=True, exist_ok=True)
        write(file, *lines, "1 0.5 0.5 0.9 0.9")
    write(folder / "labels/classes.txt", "ear", "beard")
    return folder / "labels"


FORMATS = {
    "coco": coco,
    "coco of smaller copies": lambda *given: coco(*given, (150, 100)),
    "labelme": labelme,
    "yolo": yolo,
    "yolo with confidence": lambda *given: yolo(*given, "{} {} {} {} 0.9"),
    "yolo pose": lambda *given: yolo(*given, "{} {} {} {} 0.3 0.3 2 0 0 0"),
    "yolo polygon": lambda *given: yolo(
        *given, "{left} {top} {right} {top} {right} {bottom} {left} {bottom}"
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_annotations_give_the_manifests_templates(manifest, tmp_path, name):
    names = [f"{subject}/{shot}.jpg" for subject, shot in np.ndindex(4, 2)]
    found = templates(tmp_path / "photos", tmp_path / "a.npz", boxes=FORMATS[name](tmp_path, names[:-1]))
    wanted = templates(manifest, tmp_path / "b.npz")
    np.testing.assert_allclose(found.templates, wanted.templates[:-2], atol=1e-6)
    assert list(found.subjects) == list(wanted.subjects[:-2]) and found.paths[1] == "0/0.jpg#2"


def test_unclear_annotations_are_refused(manifest, tmp_path):
    def read(boxes, **more):
        return read_data(DataSettings(data=tmp_path / "photos", boxes=boxes, **more))

    assert read(coco(tmp_path, ["0/0.jpg"]), box_label=("face",)).box(0) == (0, 0, 290, 190, SIZE)
    with pytest.raises(EarsweepError, match="no box has the label `nose`"):
        read(tmp_path / "coco.json", box_label=("nose",))
    with pytest.raises(EarsweepError, match="--boxes"):
        read_samples(tmp_path / "coco.json")
    with pytest.raises(EarsweepError, match="no box for any image"):
        read(coco(tmp_path, ["other.jpg"]))
    with pytest.raises(EarsweepError, match="unclear whether the boxes of `0`"):
        read(yolo(tmp_path, ["0.jpg"]))
    (tmp_path / "labels/classes.txt").unlink()
    with pytest.raises(EarsweepError, match="has the labels 0, 1"):
        read(tmp_path / "labels")
    with pytest.raises(EarsweepError, match="drawn on an image of 200 x 300"):
        earsweep.warp(
            write(
                tmp_path / "m.csv", "path,left,top,right,bottom,box_frame", "photos/0/0.jpg,1,2,30,40,200x300"
            ),
            out=tmp_path / "out",
            **RESIZE,
        )


def test_a_run_on_annotations_can_be_scored_again(manifest, tmp_path, job):
    boxes = coco(tmp_path, [f"{subject}/{shot}.jpg" for subject, shot in np.ndindex(4, 2)])
    job |= {"model": "test_resnet", "random_weights": True, "layers": "act1"}
    run = earsweep.sweep(tmp_path / "photos", boxes=boxes, **job)
    assert run.images == 16
    assert (
        earsweep.fit(tmp_path / "photos", boxes=boxes, from_=run.out, out=tmp_path / "encoder").images == 16
    )
