import argparse
import json
import os
from collections import defaultdict, deque
from datetime import datetime
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image

import earsweep
from earsweep import EarsweepError
from earsweep.features.blueprints import build, rebuild, stored_weights
from earsweep.features.models import load_network
from earsweep.features.pawvit import Vit
from earsweep.store.run import RunFolder
from earsweep.sweeping.rescore import reopen

pytestmark = pytest.mark.quick

PIXELS = torch.randint(256, (2, 32, 32, 3), generator=torch.manual_seed(0), dtype=torch.uint8)


def trained(name="test_resnet", seed=1, **options):
    """A model in which no tensor has the value that it starts from."""
    torch.manual_seed(seed)
    model = timm.create_model(name, **options).eval().requires_grad_(False)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.05 * torch.rand_like(tensor)
    return model


def timms_input(model, pixels):
    config = timm.data.resolve_model_data_config(model) | {
        "input_size": (3, *pixels.shape[1:3]),
        "crop_pct": 1,
    }
    transform = timm.data.create_transform(**config)
    return torch.stack([transform(Image.fromarray(each.numpy())) for each in pixels])


def assert_gives(network, expected, pixels=PIXELS):
    """The network gives these outputs, also after it is stored."""
    stored = rebuild(json.loads(json.dumps(network.config)), stored_weights(network), Path())
    for each in (network, stored):
        torch.testing.assert_close(each.module(each.normalise(pixels)), expected, rtol=0, atol=1e-4)


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


def saved(folder, content, name="w.pth"):
    (safetensors.torch.save_file if name.endswith(".safetensors") else torch.save)(content, folder / name)
    return folder / name


@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("w.pth", dict),
        ("w.safetensors", dict),
        ("w.bin", lambda state: {"model": prefixed("_orig_mod.module.", state)}),
        ("w.pt", lambda state: {"epoch": 3, "state_dict": prefixed("module.", state)}),
        ("w.ckpt", lambda state: {"state_dict": prefixed("net.", state) | {"loss.weight": torch.ones(3)}}),
        ("w.pth", lambda state: state | {"arcface.weight": torch.ones(5, 96)}),
    ],
)
def test_every_form_gives_timms_activations(name, wrap, tmp_path):
    model = trained(num_classes=7)
    network = load_network("test_resnet", 32, True, saved(tmp_path, wrap(model.state_dict()), name))
    assert not network.random_weights
    assert_gives(network, model(timms_input(model, PIXELS)))


def test_timms_training_checkpoint_gives_its_average_and_says_so(tmp_path, caplog):
    average = trained()
    content = {"state_dict": trained(seed=2).state_dict(), "state_dict_ema": average.state_dict()}
    content["args"] = argparse.Namespace(model="test_resnet", mean=None, std=None)
    network = load_network("test_resnet", 32, False, saved(tmp_path, content, "last.pth.tar"))
    assert_gives(network, average(timms_input(average, PIXELS)))
    assert "using `state_dict_ema`, not `state_dict`" in caplog.text


@pytest.mark.parametrize("head", [{}, {"fc.1.weight": torch.ones(3, 96)}, {"fc.weight": torch.ones(3, 96)}])
def test_a_classifier_that_the_file_lacks_is_no_layer(head, tmp_path):
    model = trained(num_classes=0)
    file = saved(tmp_path, model.state_dict() | head)
    assert_gives(load_network("test_resnet", 32, False, file), model(timms_input(model, PIXELS)))
    assert "Linear" not in {layer.kind for layer in earsweep.layers("test_resnet", weights=file, size=32)}


def test_a_head_that_was_replaced_whole_is_left_out(tmp_path):
    model = trained("test_convnext")
    model.head = torch.nn.Linear(64, 3)
    network = load_network("test_convnext", 32, False, saved(tmp_path, model.state_dict()))
    assert_gives(network, model.forward_features(timms_input(model, PIXELS)))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (
            lambda state: {k: v for k, v in state.items() if k != "bn1.bias"},
            "`bn1.bias` is absent in the file",
        ),
        (lambda state: state | {"layer1.1.conv1.weight": torch.ones(1)}, "is absent in the network"),
        (lambda state: state | {"bn1.bias": torch.ones(1)}, r"has the shape \[1\] in the file"),
        (
            lambda state: prefixed("student.", state) | prefixed("teacher.", state),
            "`student.` and `teacher.`",
        ),
        (lambda state: {"net": state}, "holds no tensors"),
        (lambda state: state | {"rate": Fraction(1, 3)}, r"`fractions.Fraction`.*others can run code"),
        (lambda state: state | {"register_tokens": torch.ones(1)}, "is absent in the network"),
        (lambda state: {"model": state, "args": {"model": "resnet18"}}, "Give --model resnet18"),
        (lambda state: {"model": state, "mean": [0.1] * 3, "cfg": {"mean": 0.2}}, "Give --mean and --std"),
        (lambda state: {"model": state, "args": {"std": [0, 1, 1]}}, "Give --mean and --std"),
    ],
)
def test_weights_that_do_not_fit_are_refused(change, cause, tmp_path):
    with pytest.raises(EarsweepError, match=cause):
        load_network("test_resnet", 32, False, saved(tmp_path, change(trained().state_dict())))


@pytest.mark.parametrize("zipped", [True, False])
def test_the_values_that_scripts_keep_beside_the_weights_are_no_obstacle(tmp_path, zipped):
    model, losses = trained(), defaultdict(list, train=[np.float32(1)])
    content = {"model_state_dict": model.state_dict(), "best": np.float64(0.1), "step": np.int64(3)}
    content |= {
        "random": np.random.RandomState(0).get_state(),
        "names": np.array(["a", None]),
        "none": np.ones(0),
    }
    content |= {
        "losses": losses,
        "last": deque([1], 5),
        "torch": torch.__version__,
        "when": datetime(2020, 1, 1),
    }
    content["args"] = argparse.Namespace(data=Path("ears"), name=np.str_("a"), steps=range(3))
    torch.save(content, tmp_path / "w.pth", _use_new_zipfile_serialization=zipped)
    assert_gives(
        load_network("test_resnet", 32, False, tmp_path / "w.pth"), model(timms_input(model, PIXELS))
    )


class Folder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.makedirs, (str(self.path),)


def test_no_code_runs_even_if_the_caller_allows_it_for_its_own_files(tmp_path):
    file = saved(tmp_path, trained().state_dict() | {"x": Folder(tmp_path / "ran")})
    with torch.serialization.safe_globals([os.makedirs]):
        with pytest.raises(EarsweepError, match="can run code"):
            load_network("test_resnet", 32, False, file)
        assert os.makedirs in torch.serialization.get_safe_globals()
    assert not (tmp_path / "ran").exists()


MEAN, STD = (0.2, 0.4, 0.6), (0.2, 0.2, 0.2)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {"model": state, "args": argparse.Namespace(mean=[*MEAN], std=[0.2])},
        lambda state: {"model": state, "mean": np.array(MEAN), "std": torch.tensor(STD)},
        lambda state: {
            "model": state,
            "hyper_parameters": {"image_mean": MEAN, "image_std": np.float32(0.2)},
        },
        lambda state: {
            "model": state,
            "cfg": {"DATA": {"PIXEL_MEAN": [51, 102, 153], "PIXEL_STD": [51] * 3}},
        },
        lambda state: (
            prefixed("net.", state) | {"norm.mean": torch.tensor([[MEAN]]), "norm.std": torch.tensor(STD)}
        ),
    ],
)
def test_the_normalisation_that_a_file_names_is_used_unless_flags_give_another(wrap, tmp_path):
    file = saved(tmp_path, wrap(trained().state_dict()))
    network = load_network("test_resnet", 32, False, file)
    assert (network.mean, network.std) == (MEAN, STD)
    network = load_network("test_resnet", 32, False, file, std=MEAN)
    assert (network.mean, network.std) == (MEAN, MEAN)


def test_a_safetensors_file_names_its_settings_in_its_metadata(tmp_path):
    metadata = {"mean": json.dumps(MEAN), "std": "0.2,0.2,0.2", "input_size": "[3, 48, 32]"}
    safetensors.torch.save_file(trained().state_dict(), tmp_path / "w.safetensors", metadata)
    network = load_network("test_resnet", None, False, tmp_path / "w.safetensors")
    assert (network.mean, network.std, network.size) == (MEAN, STD, (48, 32))


def test_the_mean_of_a_score_is_no_normalisation(tmp_path):
    model = trained()
    content = {"model": model.state_dict(), "mean": 0.93, "std": 0.01, "eer": {"mean": 0.3, "std": 0.2}}
    assert_gives(
        load_network("test_resnet", 32, False, saved(tmp_path, content)), model(timms_input(model, PIXELS))
    )


def test_the_network_is_built_as_timms_training_script_built_it(tmp_path):
    model = trained(global_pool="max", act_layer="silu")
    arguments = argparse.Namespace(gp="max", model_kwargs={"act_layer": "silu"}, img_size=32, input_size=None)
    network = load_network(
        "test_resnet", None, False, saved(tmp_path, {"model": model.state_dict(), "args": arguments})
    )
    assert network.size == 32
    assert_gives(network, model(timms_input(model, PIXELS)))


def test_the_positions_of_a_tall_input_are_not_taken_for_a_squares(tmp_path):
    content = {
        "model": trained("test_vit", img_size=(64, 16)).state_dict(),
        "args": {"input_size": [3, 64, 16]},
    }
    assert load_network("test_vit", None, False, saved(tmp_path, content)).size == (64, 16)
    with pytest.raises(EarsweepError, match="was trained at 64x16"):
        load_network("test_vit", 32, False, saved(tmp_path, content))


def test_a_vit_needs_its_size_or_is_resampled_as_timm_does(tmp_path):
    tall, pixels = trained("test_vit", img_size=(32, 16)), PIXELS[:, :, :16]
    file = saved(tmp_path, tall.state_dict())
    assert_gives(load_network("test_vit", (32, 16), False, file), tall(timms_input(tall, pixels)), pixels)
    with pytest.raises(EarsweepError, match=r"`pos_embed`.*--size"):
        load_network("test_vit", None, False, file)

    file = saved(tmp_path, trained("test_vit").state_dict())
    small = timm.create_model(
        "test_vit", True, pretrained_cfg_overlay={"file": str(file)}, img_size=32
    ).eval()
    assert_gives(load_network("test_vit", 32, False, file), small(timms_input(small, PIXELS)))
    with pytest.raises(EarsweepError, match="has the shape"):  # timm would resample the patches too
        load_network("test_vit", 32, False, saved(tmp_path, trained("test_vit", patch_size=8).state_dict()))


@pytest.mark.parametrize("name", ["w.pth", "w.safetensors"])
@pytest.mark.parametrize("model", ["test_resnet", "test_vit"])
def test_weights_given_as_the_model_name_the_flag(model, name, tmp_path):
    file = saved(tmp_path, trained(model).state_dict(), name)
    with pytest.raises(EarsweepError, match="--model NAME --weights FILE"):
        earsweep.layers(file)
    for other in ("hog", "hf:some/model", file):
        with pytest.raises(EarsweepError, match="Leave out --weights"):
            earsweep.layers(other, weights=file)


def test_a_run_finds_its_weights_from_another_folder(own_ears, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = saved(tmp_path, trained().state_dict())
    job = {"model": "test_resnet", "weights": "w.pth", "size": 32, "layers": "layer1.0,layer2.0"}
    assert not earsweep.sweep(own_ears, **job, out="run").rows[0].random_weights
    learned = earsweep.fit(own_ears, **job, orient="none", out="learned").out.resolve()
    monkeypatch.chdir(own_ears)
    run, cpu = RunFolder(Path("../run")), torch.device("cpu")
    reopen(run, {}, cpu)  # as `fuse` and `scores` do
    copied = earsweep.fit(".", from_="../run", out="../copied").out
    saved(tmp_path, trained(seed=2).state_dict())
    with pytest.raises(EarsweepError, match="the weights changed"):
        reopen(run, {}, cpu)
    file.unlink()
    with pytest.raises(EarsweepError, match="are gone"):
        reopen(run, {}, cpu)
    for encoder in (learned, copied):
        assert earsweep.embed(".", encoder=encoder, out="../t.npz", overwrite=True).images == 12


@pytest.mark.parametrize("name", ["hf-hub:lab/ears", "lab/ears"])
def test_a_timm_model_on_the_hub_is_built_again_without_it(name, hub_folder):
    arguments = {"depth": 2, "img_size": [32, 16]}
    model, pixels = trained("test_vit", num_classes=5, **arguments), PIXELS[:, :, :16]
    model.pretrained_cfg |= {"mean": (0.1, 0.2, 0.3), "input_size": (3, 32, 16)}
    timm.models.save_for_hf(model, hub_folder, model_args=arguments, safe_serialization=True)
    network = load_network(name, None, False)
    assert (network.size, network.revision) == ((32, 16), hub_folder.name)
    (hub_folder / "config.json").unlink()
    assert_gives(network, model(timms_input(model, pixels)), pixels)
    with pytest.raises(EarsweepError, match=r"lab/ears: .*config\.json"):
        load_network(name, None, False)


def test_a_blueprint_cannot_name_a_file_to_load(tmp_path):
    options = {"checkpoint_path": str(saved(tmp_path, trained().state_dict()))}
    with pytest.raises(LookupError, match="not allowed"):
        build({"library": "timm", "name": "test_resnet", "options": options})


def arcface_vit(folder, **options):
    torch.manual_seed(0)
    model = Vit(8, 1, embedding=4, **options).eval()
    state = {name.replace("embedding.", "feature.3."): value for name, value in model.state_dict().items()}
    return model, str(saved(folder, state))


@pytest.mark.parametrize(("patch", "stride"), [(28, 14), (16, 8), (56, 28)])
def test_overlapping_patches_get_their_stride(patch, stride, tmp_path):
    model, file = arcface_vit(tmp_path, patch=patch, stride=stride)
    network, images = load_network(file, None, False), torch.randn(2, 3, 112, 112)
    assert network.size == 112
    projection = model.patch_embed.proj
    patches = torch.nn.functional.conv2d(images, projection.weight, projection.bias, stride)
    np.testing.assert_allclose(network.module.patch_embed(images), patches.flatten(2).mT.detach(), atol=1e-5)


def test_patches_that_fit_two_usual_sizes_need_one_named(tmp_path):
    _, file = arcface_vit(tmp_path, patch=28, size=224)
    with pytest.raises(EarsweepError, match="--size 112 if they overlap at a stride of 12, or --size 224"):
        load_network(file, None, False)
    assert load_network(file, 224, False).module.patch_embed.proj.stride == (28, 28)


def test_patches_that_fit_no_stride_need_a_size(tmp_path):
    _, file = arcface_vit(tmp_path, patch=12, size=168)  # as many as a stride of 8 gives with padding
    for size in (None, 112):
        with pytest.raises(EarsweepError, match="196 patches of 12 px do not cover 112 px"):
            load_network(file, size, False)
    assert load_network(file, 168, False).module.patch_embed.proj.stride == (12, 12)
    assert load_network(arcface_vit(tmp_path, patch=16, size=224)[1], None, False).size == 224
