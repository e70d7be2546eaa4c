import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageOps

import earsweep
from earsweep import EarsweepError
from earsweep.alignment import orient
from earsweep.encoder.embedding import EmbedJob
from earsweep.features.blueprints import build
from earsweep.features.transformers_storage import safe_config
from earsweep.store.templates import read_templates
from tests.support import SMALL_FIT, call, read_csv


@pytest.fixture
def make(encoder, ears, tmp_path):
    def make(name, data=ears, **settings):
        return earsweep.embed(data, **{"encoder": encoder, "out": tmp_path / name} | settings).out

    return make


@pytest.mark.parametrize("suffix", ["npz", "zarr", "parquet", "mat"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("fp32", 1e-6), ("fp16", 1e-3), ("int8", 1e-2)])
def test_every_form_holds_the_same_templates(make, own_ears, encoder, suffix, dtype, tolerance):
    (own_ears / "004").rename(own_ears / "Đức (4)")
    plain = np.load(make("plain.npz", own_ears, dtype="fp32"))
    found = read_templates(make(f"t.{suffix}", own_ears, dtype=dtype))
    np.testing.assert_allclose(found.floats(), plain["templates"], atol=tolerance)
    assert found.paths == plain["paths"].tolist() and (found.paths[-1], found.subjects[-1]) == (
        "Đức (4)/3.jpg",
        "Đức (4)",
    )
    assert (
        found.encoder == plain["encoder"] == json.loads((encoder / "encoder.json").read_text())["fingerprint"]
    )


def test_a_template_depends_on_its_image_alone_and_skips_shift_nothing(make, ears, tmp_path, tune, device):
    whole = np.load(make("whole.npz", dtype="fp32"))
    flat = tmp_path / "flat"
    flat.mkdir()
    for name, source in {"b": "003/2.jpg", "e": "001/1.jpg", "f": "009/5.jpg"}.items():
        shutil.copy(ears / source, flat / f"{name}.jpg")
    for name in "acd":
        (flat / f"{name}.jpg").write_text("?")
    tune(PART=2, DECODE_BATCH=2, ENCODER_BATCH=2)  # c and d make a part with nothing usable
    few, one = (
        np.load(make(f"{n}.npz", data, dtype="fp32", device=device))
        for n, data in enumerate((flat, flat / "f.jpg"))
    )
    assert few["paths"].tolist() == ["b.jpg", "e.jpg", "f.jpg"] and one["paths"].tolist() == ["f.jpg"]
    np.testing.assert_allclose(
        [*few["templates"], *one["templates"]], whole["templates"][[11, 0, 44, 44]], atol=1e-4
    )
    with pytest.raises(EarsweepError, match="no image can be used"):
        make("none.npz", flat / "a.jpg")


def test_embedding_resumes_and_never_replaces_other_work(make, encoder, ears, tmp_path, monkeypatch, tune):
    tune(PART=16, DECODE_BATCH=16)
    job, real = {"encoder": encoder, "out": tmp_path / "t.npz", "device": "cpu"}, EmbedJob._as_part

    def stopped(self, encoded):
        if encoded.aligned.batch.rows[0] == 48:
            raise KeyboardInterrupt
        return real(self, encoded)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(EmbedJob, "_as_part", stopped)
        earsweep.embed(ears, **job)
    min(tmp_path.glob(".t.npz.unfinished/parts/*")).write_bytes(b"torn")
    assert [earsweep.embed(ears, **job).images_reused for _ in range(2)] == [32, 60]
    np.testing.assert_array_equal(
        np.load(job["out"])["templates"], np.load(make("whole.npz", device="cpu"))["templates"]
    )
    assert not list(tmp_path.glob(".*"))
    with pytest.raises(EarsweepError, match="--overwrite"):
        earsweep.embed(ears, dtype="int8", **job)


def test_match_agrees_with_faiss_and_can_say_unknown(make, encoder, tmp_path, tune):
    faiss = pytest.importorskip("faiss")
    tune(MATCH_GALLERY=7, MATCH_PROBES=25)
    gallery, probes = make("g.npz", where=[f"subject=00{n}" for n in range(1, 7)]), make("p.zarr")
    found = json.loads(
        call("match", gallery, probes, "--fmr", "1e-2", "--out", tmp_path / "m.csv", "--json").stdout
    )
    entries = np.load(gallery)
    index = faiss.IndexFlatIP(entries["templates"].shape[1])
    index.add(entries["templates"].astype(np.float32))
    scores, rows = index.search(read_templates(probes).floats(), 5)
    assert [[each["path"] for each in probe["candidates"]] for probe in found] == entries["paths"][
        rows
    ].tolist()
    threshold = json.loads((encoder / "encoder.json").read_text())["thresholds"]["1e-2"]
    assert [probe["matched"] for probe in found] == (scores[:, 0] >= threshold).tolist()
    assert found[0]["decision"] == "001" and "unknown" in {probe["decision"] for probe in found[30:]}
    assert (
        len(read_csv(tmp_path / "m.csv")) == 300
        and "unknown" in call("match", gallery, probes, "--threshold", 1).stdout
    )
    with pytest.raises(EarsweepError, match="no threshold"):
        earsweep.match(gallery, probes, fmr=1e-4)


def test_templates_of_two_encoders_are_refused(make, ears, tmp_path):
    other = earsweep.fit(ears, out=tmp_path / "other", **SMALL_FIT).out
    with pytest.raises(EarsweepError, match="Embed both with one encoder"):
        earsweep.match(make("a.npz"), make("b.npz", encoder=other))


def test_anyones_embeddings_can_be_scored(make, tmp_path):
    ours = np.load(make("t.npz", dtype="fp32"))
    np.savez(
        tmp_path / "theirs.npz", templates=ours["templates"] * np.arange(1, 61)[:, None], paths=ours["paths"]
    )
    (row,) = earsweep.sweep(tmp_path / "theirs.npz", out=tmp_path / "run").rows
    expected = earsweep.evaluate(tmp_path / "t.npz")
    assert (row.eer, row.auc, row.genuine) == pytest.approx((expected.eer, expected.auc, 120), abs=1e-5)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"templates": np.eye(2), "paths": np.array([print, print])}, "no sound template file"),
        ({"templates": np.eye(2), "paths": ["a"]}, "2 templates, 1 paths"),
        ({"templates": np.full((2, 2), np.nan), "paths": ["a", "b"]}, "template of a holds NaN"),
        ({"templates": np.eye(2)}, "no `subjects`"),
        ({"templates": np.eye(2), "about": '{"format_version": 9}'}, "Upgrade"),
    ],
)
def test_a_faulty_template_file_is_refused(tmp_path, arrays, cause):
    np.savez(tmp_path / "t.npz", **arrays)
    with pytest.raises(EarsweepError, match=cause):
        earsweep.evaluate(tmp_path / "t.npz")


def test_a_changed_encoder_is_refused_and_names_no_code(make, encoder, tmp_path):
    copy = shutil.copytree(encoder, tmp_path / "copy")
    with (copy / "weights.safetensors").open("r+b") as file:
        file.seek(-9, 2)
        file.write(b"x")
    with pytest.raises(EarsweepError, match="damaged"):
        make("t.npz", encoder=copy)
    with pytest.raises(LookupError):
        build({"library": "timm", "name": "local-dir:resnet18"})
    assert safe_config({"a": 1, "auto_map": 2, "inner": {"_attn_implementation": 3}}) == {
        "a": 1,
        "inner": {},
    }


def test_onnx_gives_our_templates_with_the_orientation_inside(own_ears, tmp_path, monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    size = (128, 96)
    # A margin that leaves about half of the images alone, so that ONNX must know it.
    monkeypatch.setattr(orient, "weak_margin", lambda evidence: 0.99 * float(np.median(np.abs(evidence))))
    encoder = earsweep.fit(own_ears, out=tmp_path / "e", **SMALL_FIT | {"orient": "auto", "size": size}).out
    (own_ears / "mirrored").mkdir()
    for number, file in enumerate(sorted(own_ears.glob("*/*"))):
        ImageOps.mirror(Image.open(file)).save(own_ears / "mirrored" / f"{number}.png")
    ours = read_templates(earsweep.embed(own_ears, encoder=encoder, out=tmp_path / "t.npz", dtype="fp32").out)
    turned = np.abs(ours.templates[:12] - ours.templates[12:]).max(1) < 1e-3
    assert 0 < turned.sum() < 12
    assert [path in ours.about["uncertain_side"] for path in ours.paths] == [*~turned, *~turned]

    call("export", encoder, "--out", tmp_path / "e.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "e.onnx")
    pixels = np.stack([Image.open(own_ears / path).resize(size[::-1], Image.BILINEAR) for path in ours.paths])
    theirs = np.concatenate([session.run(None, {"pixels": part})[0] for part in (pixels[:1], pixels[1:])])
    assert (theirs * ours.templates).sum(1).min() > 0.9999
    assert session.get_modelmeta().custom_metadata_map["encoder"] == ours.encoder


def test_other_preprocessing_gives_another_fingerprint_and_no_thresholds(make, encoder, own_ears):
    lines = [f"{file.relative_to(own_ears)},{file.parent.name},R,15,20,20" for file in own_ears.glob("*/*")]
    (data := own_ears / "m.csv").write_text("\n".join(["path,subject,side,x,y,corner_distance", *lines]))
    record = json.loads((encoder / "encoder.json").read_text())
    own = make("own.npz", data, orient="none", align="resize", eye_ratio=0.3)  # a resize has no use for it
    assert read_templates(own).encoder == record["fingerprint"]
    assert read_templates(own).about["thresholds"] == record["thresholds"]
    overrides = [{"orient": "labels"}, {"align": "eye"}, {"align": "eye", "eye_ratio": 0.3}]
    files = [make(f"{number}.npz", data, **flags) for number, flags in enumerate(overrides)]
    assert len({read_templates(file).encoder for file in (own, *files)}) == 4
    with pytest.raises(EarsweepError, match="Embed both with one encoder"):
        earsweep.match(own, files[0])
    probes = make("probes.npz", data, orient="labels", where="subject=001")
    assert [each.matched for each in earsweep.match(files[0], probes)] == [None] * 3


def test_sides_that_an_embed_chooses_itself_hold_for_its_images_only(make, own_ears):
    flags = {"orient": "auto", "random_weights": True}
    files = make("all.npz", own_ears, **flags), make("one.npz", own_ears, where="subject=001", **flags)
    with pytest.raises(EarsweepError, match="Embed both with one encoder"):
        earsweep.match(*files)
