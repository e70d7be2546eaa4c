"""Templates from a model alone, with no encoder and no labels."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import earsweep
from earsweep import EarsweepError
from earsweep.store.templates import read_templates
from tests.support import TinyNet, call, plain_images, plain_metrics, plain_scores

RANDOM = {"model": "test_resnet", "random_weights": True, "size": 32}


def unit(values):
    return torch.nn.functional.normalize(values.flatten(1)).detach().numpy()


def templates(data, out, **settings):
    return read_templates(earsweep.embed(data, out=out, dtype="fp32", **settings).out)


@pytest.mark.parametrize(("name", "size"), [("test_resnet", 32), ("test_vit", 160), ("test_convnext", 32)])
def test_a_template_is_timms_output_without_a_classifier(own_ears, tmp_path, name, size):
    torch.manual_seed(1)
    model = timm.create_model(name).eval()
    torch.save(model.state_dict(), weights := tmp_path / "weights.pth")
    model.reset_classifier(0)
    settings = {"model": name, "weights": weights, "size": size}
    settings |= {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
    found = templates(own_ears, tmp_path / "t.npz", **settings)
    files = [own_ears / path for path in found.paths]
    np.testing.assert_allclose(found.templates, unit(model(plain_images(files, size))), atol=1e-5)
    encoder = earsweep.Encoder(**settings)
    np.testing.assert_allclose(encoder.embed(files), found.templates, atol=1e-5)
    assert encoder.fingerprint == found.encoder and not encoder.thresholds


def test_a_transformers_classifier_gives_its_class_token(own_ears, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, **sizes)).eval()
    model.save_pretrained(tmp_path / "vit")
    colours = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
    found = templates(own_ears, tmp_path / "t.npz", model=f"hf:{tmp_path / 'vit'}", **colours)
    tokens = model.vit(plain_images([own_ears / path for path in found.paths], 32)).last_hidden_state
    np.testing.assert_allclose(found.templates, unit(tokens[:, 0]), atol=1e-5)


def test_a_module_gives_what_its_classifier_takes_in(own_ears, tmp_path):
    found = templates(own_ears, tmp_path / "t.npz", model=TinyNet(), size=24)
    layers = TinyNet().plain_layers(plain_images([own_ears / path for path in found.paths], 24))
    np.testing.assert_allclose(found.templates, unit(layers["head.1"]), atol=1e-5)


@pytest.mark.parametrize("norm", ["channel", "patch", "spatial-mean"])
def test_a_layer_and_a_norm_give_the_sweeps_scores(own_ears, job, tmp_path, norm):
    job |= {"layers": "add", "norms": norm}
    found = read_templates(earsweep.embed(own_ears, **job | {"out": tmp_path / "t.npz"}).out)
    assert found.templates.dtype == np.float32  # the row is narrow
    layer = TinyNet().plain_layers(plain_images([own_ears / path for path in found.paths], 24))["add"]
    scores = found.templates @ found.templates.T
    np.testing.assert_allclose(scores, plain_scores(layer, norm), atol=1e-5)
    a, b = np.triu_indices(12, 1)
    (row,) = earsweep.sweep(own_ears, **job).rows
    assert (row.eer, row.auc) == pytest.approx(plain_metrics(a // 3 == b // 3, scores[a, b]), abs=2e-3)


def test_whatever_changes_the_templates_changes_the_fingerprint(own_ears):
    changes = [
        {},
        {"size": 48},
        {"std": "1,1,1"},
        {"layers": "layer2"},
        {"layers": "layer2", "norms": "patch"},
    ]
    assert len({earsweep.Encoder(**RANDOM | each).fingerprint for each in changes}) == len(changes)


def test_int8_uses_its_whole_range(own_ears, tmp_path):
    exact = templates(own_ears, tmp_path / "a.npz", **RANDOM)
    small = read_templates(earsweep.embed(own_ears, out=tmp_path / "b.npz", dtype="int8", **RANDOM).out)
    assert 80 <= np.abs(small.templates).max() < 127
    np.testing.assert_allclose(small.floats(), exact.templates, atol=0.51 / small.about["scale"])


def test_export_writes_the_same(own_ears, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    ours = templates(own_ears, tmp_path / "t.npz", **RANDOM)
    call("export", "--model", "test_resnet", "--random-weights", "--size", 32, "--out", tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    pixels = np.stack([Image.open(own_ears / path).resize((32, 32), Image.BILINEAR) for path in ours.paths])
    np.testing.assert_allclose(session.run(None, {"pixels": pixels})[0], ours.templates, atol=1e-5)
    assert session.get_modelmeta().custom_metadata_map["encoder"] == ours.encoder


def test_a_dry_run_writes_nothing(own_ears, tmp_path):
    estimate = earsweep.embed(own_ears, out=tmp_path / "t.npz", dry_run=True, batch=5, **RANDOM)
    assert (estimate.images, estimate.batch, estimate.disk) == (12, 5, 12 * 96 * 2)
    assert [path.name for path in tmp_path.iterdir()] == ["ears"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model": None}, "or one --model"),
        ({"model": "hog"}, "Choose a network"),
        ({"encoder": "e"}, "brings its own model"),
        ({"layers": "layer1.*"}, "a template is one"),
        ({"norms": "patch"}, "one of --layers"),
        ({"min_quality": 1}, "lacks the mean"),
        ({"shard_rows": 5}, "End the name in .parquet"),
    ],
)
def test_what_cannot_be_done_is_refused(own_ears, tmp_path, changes, cause):
    with pytest.raises(EarsweepError, match=cause):
        earsweep.embed(own_ears, out=tmp_path / "t.npz", **RANDOM | changes)
