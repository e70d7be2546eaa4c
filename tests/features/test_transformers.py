import json
from pathlib import Path

import pytest
import torch
from PIL import Image

import earsweep
from earsweep import EarsweepError
from earsweep.features.blueprints import rebuild, stored_weights
from earsweep.features.capture import TracedNetwork
from earsweep.features.models import load_network
from earsweep.features.renamed_layers import layer_by_signature, signatures

transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
VIT = SMALL | {"image_size": 32, "patch_size": 8}
CONFIGS = {
    "ViT": VIT,
    "Dinov2": VIT | {"use_swiglu_ffn": True},
    "CLIP": {"vision_config": VIT, "text_config": SMALL | {"vocab_size": 8}},
    "MobileViT": {"hidden_sizes": [8] * 3, "neck_hidden_sizes": [8] * 7, "initializer_range": 0.2},
}


def save_model(folder, family, processor=None, **changes):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**CONFIGS[family] | changes)
    model = getattr(transformers, f"{family}Model")(config).eval()
    model.save_pretrained(folder)
    if processor is not None:
        kind = {"image_processor_type": f"{processor.pop('kind', family)}ImageProcessor"}
        (folder / "preprocessor_config.json").write_text(json.dumps(kind | processor))
    return getattr(model, "vision_model", model)


@pytest.mark.parametrize(
    ("family", "processor", "changes"),
    [
        ("ViT", {}, {}),  # the class's default is 0.5, and not ImageNet's
        ("ViT", {"image_mean": 0.3, "image_std": 0.2}, {}),
        ("ViT", {"rescale_factor": 1 / 127.5}, {}),
        ("ViT", {"do_rescale": False, "image_mean": [120, 110, 100], "image_std": [60, 50, 70]}, {}),
        ("ViT", {"kind": "EfficientNet", "rescale_offset": True, "image_std": [0.4, 0.5, 0.6]}, {}),
        ("ViT", {"size": {"height": 32, "width": 16}}, {"image_size": [32, 16]}),
        ("MobileViT", {"crop_size": {"height": 64, "width": 32}}, {}),
        ("CLIP", {}, {}),
        ("Dinov2", {"kind": "Bit", "do_normalize": False}, {}),
    ],
)
@torch.no_grad()
def test_activations_equal_those_of_the_librarys_own_pipeline(family, processor, changes, tmp_path, caplog):
    model = save_model(tmp_path, family, processor, **changes)
    network = load_network(f"hf:{tmp_path}", None if "size" in str(processor) else 32, False)
    assert network.size == ((64, 32) if family == "MobileViT" else (32, 16) if changes else 32)
    shape = (2, *(network.size if isinstance(network.size, tuple) else (32, 32)), 3)
    pixels = torch.randint(256, shape, dtype=torch.uint8)
    images = [Image.fromarray(each.numpy()) for each in pixels]
    own = transformers.AutoImageProcessor.from_pretrained(tmp_path)
    theirs = own(images, do_resize=False, do_center_crop=False, return_tensors="pt")["pixel_values"]
    stored = rebuild(json.loads(json.dumps(network.config)), stored_weights(network), Path())
    for each in (network, stored):
        torch.testing.assert_close(each.normalise(pixels), theirs, rtol=0, atol=1e-4)
        found = each.module(each.normalise(pixels), **each.arguments).last_hidden_state
        torch.testing.assert_close(found, model(theirs).last_hidden_state, rtol=0, atol=1e-4)
    assert "processor" not in caplog.text


def test_a_processor_that_does_more_than_scale_needs_a_mean_and_a_deviation(tmp_path, monkeypatch):
    save_model(tmp_path, "ViT", {})
    kind = type(transformers.AutoImageProcessor.from_pretrained(tmp_path))
    plain = kind.__call__
    monkeypatch.setattr(
        kind, "__call__", lambda *a, **k: {"pixel_values": plain(*a, **k)["pixel_values"] ** 3}
    )
    with pytest.raises(EarsweepError, match=r"does more than scale.*--mean and --std"):
        load_network(f"hf:{tmp_path}", None, False)


def test_a_normalisation_is_never_guessed(tmp_path):
    save_model(tmp_path, "ViT")
    with pytest.raises(EarsweepError, match="names no image processor"):
        earsweep.Encoder(model=f"hf:{tmp_path}")
    assert earsweep.Encoder(model=f"hf:{tmp_path}", mean=[0.5] * 3, std=[0.5] * 3).values == 16
    assert earsweep.layers(f"hf:{tmp_path}") and load_network(f"hf:{tmp_path}", None, True)


def test_a_bare_hub_id_is_transformers_by_its_config(hub_folder):
    save_model(hub_folder, "ViT", {"size": 32})
    assert earsweep.layers("lab/ears") == earsweep.layers("hf:lab/ears")
    (hub_folder / "config.json").write_text("{}")
    with pytest.raises(EarsweepError, match="neither timm's nor transformers'"):
        earsweep.layers("lab/ears")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_hidden_layers": 3}, "lacks"),
        ({"num_hidden_layers": 1}, "has more blocks"),
        ({"intermediate_size": 8}, "has another shape"),
    ],
)
def test_a_checkpoint_that_does_not_fit_its_config_is_refused(change, cause, tmp_path):
    save_model(tmp_path, "ViT", {})
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(EarsweepError, match=cause):
        load_network(f"hf:{tmp_path}", None, False)


def test_a_layer_is_found_by_what_it_computes(tmp_path):
    save_model(tmp_path, "ViT", {"size": 32})
    model = TracedNetwork(load_network(f"hf:{tmp_path}", None, False))
    first, second, *_ = (layer for layer in model.layers if layer.kind == "Add")
    signature = signatures(model, [second])[second.name]
    assert layer_by_signature(model, first.name, signature) == second
    assert layer_by_signature(model, second.name, signature | {"projections": [1.0] * 8}) is None


def test_a_run_finds_its_models_folder_from_another(own_ears, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(tmp_path / "vit", "ViT", {"size": 32})
    earsweep.sweep(own_ears, model="hf:vit", layers="layernorm", out="run")
    monkeypatch.chdir(own_ears)
    assert earsweep.fit(".", from_="../run", out="../encoder").images == 12
