import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from scipy.ndimage import rotate
from torch.nn.functional import interpolate, normalize
from torch.utils.flop_counter import FlopCounterMode

import earsweep
from earsweep import EarsweepError
from earsweep.data.synthetic import write_ears
from earsweep.encoder.folder import EncoderFolder
from earsweep.encoder.graph import Branch
from earsweep.encoder.learned import LearnedProjection
from earsweep.features.models import load_network
from earsweep.settings.encoding import FitSettings
from earsweep.training import loop
from earsweep.training.augment import Augment
from earsweep.training.loop import Trainer, embeddings
from earsweep.training.losses import MapDistillationLoss
from earsweep.training.teacher import Teacher
from tests.support import ROOT, coordinates

QUICK = {"arch": "test_resnet", "random_weights": True, "size": "48x32", "batch": 16, "device": "cpu"}
SHORT = QUICK | {"epochs": 1, "orient": "none"}


def record(folder):
    return json.loads((folder / "run.json").read_text())


def pixels_of(folder):
    files = sorted(folder.glob("*/*"))
    return np.stack([np.asarray(Image.open(file).resize((32, 48), Image.BILINEAR)) for file in files])


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """20 people, of whom 4 are held out, through the config that makes an encoder."""
    home = tmp_path_factory.mktemp("tuned")
    data = write_ears(home / "ears", 20, 12)
    job = QUICK | {"epochs": 6, "validation": 0.2, "learning_rate": 3e-3}
    return data, earsweep.run(ROOT / "configs/ear-encoder.yaml", data=data, out=home / "t", **job).trainings[
        0
    ]


def test_each_kind_of_network_gets_its_recipe_and_a_flag_wins(own_ears, tmp_path):
    job = {"random_weights": True, "epochs": 1, "orient": "none"}
    for name, settings, expected in (
        ("a", {"arch": "test_resnet", "margin": 0}, ("fine-tune", [96, 64], 64, 0)),
        ("b", {"arch": "test_resnet", "recipe": "paw-vit"}, ("paw-vit", 112, 128, 0.4)),
        ("c", {"arch": "vit-t", "size": "56x28"}, ("paw-vit", [56, 28], 128, 0.4)),
        ("c", {"size": "56x28"}, ("paw-vit", [56, 28], 128, 0.4)),  # its folder resumes as a ViT
        ("e", {"recipe": "paw-vit", "size": 28}, ("paw-vit", 28, 128, 0.4)),
    ):
        identity = record(earsweep.train(own_ears, out=tmp_path / name, **job, **settings).out)["identity"]
        assert tuple(identity[key] for key in ("recipe", "size", "batch", "margin")) == expected
    with pytest.raises(EarsweepError, match="canvas cannot be mirrored"):
        earsweep.train(own_ears, arch="vit-t", align="fan", augment="mirror", out=tmp_path / "d")


def test_the_learning_rate_follows_the_size_of_the_users_weights(own_ears, tmp_path):
    state = load_network("test_resnet", None, True).module.state_dict()
    rates = []
    for factor in (1, 10):
        torch.save({k: v * factor if v.ndim > 1 else v for k, v in state.items()}, tmp_path / "own.pth")
        out = earsweep.train(own_ears, weights=tmp_path / "own.pth", out=tmp_path / str(factor), **SHORT).out
        rates.append(record(out)["identity"]["learning_rate"])
    assert rates[1] == pytest.approx(10 * rates[0])


@pytest.mark.parametrize(("orient", "classes"), [("none", 4), (None, 8)])
def test_the_mirror_images_of_oriented_ears_are_classes_of_their_own(
    own_ears, tmp_path, monkeypatch, orient, classes
):
    files = sorted(own_ears.glob("*/*"))
    (tmp_path / "set.csv").write_text(
        "path,subject,side\n" + "".join(f"{f},{f.parent.name},L\n" for f in files)
    )
    seen, real = [], loop._WithLoss.forward
    monkeypatch.setattr(loop._WithLoss, "forward", lambda *given: seen.append(given[1:3]) or real(*given))
    job = SHORT | {"epochs": 8, "orient": orient, "augment": "mirror", "validation": 0}
    model = earsweep.train(tmp_path / "set.csv", out=tmp_path / "t", **job).trainings[0].model
    network = load_network(str(model), None, False)
    originals = network.normalise(torch.from_numpy(pixels_of(own_ears)))
    both = torch.cat([originals, originals.flip(3)]).flatten(1)
    images, labels = map(torch.cat, zip(*seen, strict=True))
    rows = torch.cdist(images.flatten(1), both).argmin(1)
    assert torch.equal(labels, rows // 3 % classes) and 0.3 < (rows >= 12).float().mean() < 0.7
    assert network.preprocessing.orient == "none" and network.training.mirror_sum


def test_turning_keeps_to_its_angle_and_shear_on_a_tall_image():
    torch.manual_seed(0)
    turned = Augment(["turn"])(torch.from_numpy(coordinates(64, 96)).expand(200, -1, -1, -1))[..., :2]
    across, down = turned[:, 48, 40] - turned[:, 48, 24], turned[:, 56, 32] - turned[:, 40, 32]
    angles = torch.atan2(down[:, 0], down[:, 1]).rad2deg()
    assert 24 < angles.max() < 26.1 and -26.1 < angles.min() < -24
    assert 0.18 < torch.cosine_similarity(across, down).abs().max() < np.sin(np.arctan(0.2)) + 1e-3


def test_a_step_on_a_gpu_is_in_bfloat16_and_does_not_wait(gpu, ears, tmp_path, monkeypatch):
    waits, real = [], Trainer._step

    def step(self, *given):
        before = gpu.counts["host waits"]
        loss = real(self, *given)
        waits.append(gpu.counts["host waits"] - before)
        assert self._dtype == torch.bfloat16 and not self._scaler.is_enabled()
        return loss

    monkeypatch.setattr(Trainer, "_step", step)
    # torch's clipping asks C++ for the device, which takes simulated tensors for the host's.
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *_: None)
    earsweep.train(ears, out=tmp_path, decoder="pillow", **SHORT | {"device": "cuda"})
    assert waits[1:] == [0, 0, 0] and gpu.counts["host waits"]


def test_the_encoder_is_measured_on_the_people_that_neither_step_saw(tuned, tmp_path, caplog):
    data, training = tuned
    assert training.epoch == 6 and len(load_network(str(training.model), None, False).training.images) == 192
    encoder = training.encoder
    assert (encoder.held_out["genuine"], encoder.held_out["impostor"]) == (4 * 66, 6 * 144)
    seen = load_network(str(training.model), None, False).training.images
    file = np.load(earsweep.embed(data, encoder=encoder.out, dtype="fp32", out=tmp_path / "t.npz").out)
    unseen = ~np.isin(file["digests"], list(seen))
    measured = earsweep.evaluate(templates=file["templates"][unseen], subjects=file["subjects"][unseen])
    assert encoder.held_out["auc"] == pytest.approx(measured.auc, abs=1e-3)
    assert measured.auc > training.auc - 0.01

    trained_on = [f"subject={name}" for name in set(file["subjects"][~unseen])]
    assert earsweep.fit(data, where=trained_on, model=training.model, out=tmp_path / "e").held_out is None
    assert "was not trained on" in caplog.text


@pytest.mark.parametrize("exported", ["encoder", "checkpoint"])
def test_the_mirror_sum_is_kept_in_onnx(tuned, own_ears, tmp_path, exported):
    onnxruntime = pytest.importorskip("onnxruntime")
    _, training = tuned
    pixels = pixels_of(own_ears)
    if exported == "encoder":
        source, ours = training.encoder.out, earsweep.Encoder(training.encoder.out).embed(pixels)
    else:
        source = training.model
        ours = embeddings(load_network(str(source), None, False), torch.tensor(pixels), torch.device("cpu"))
    session = onnxruntime.InferenceSession(earsweep.export(source, out=tmp_path / "e.onnx").out)
    for images in (pixels, pixels[:, :, ::-1].copy()):
        np.testing.assert_allclose(session.run(["template"], {"pixels": images})[0], ours, atol=1e-4)


def test_the_card_counts_parameters_and_operations(tuned):
    _, training = tuned
    stored = json.loads((training.encoder.out / "encoder.json").read_text())
    assert stored["models"][0]["heads"][-1]["layer"] == "backbone.layer2.0.add"
    backbone = load_network(str(training.model), None, False).module.backbone
    backbone.layer3 = backbone.layer4 = torch.nn.Identity()  # the encoder ends before them
    with FlopCounterMode(display=False) as counter:
        backbone(torch.zeros(4, 3, 48, 32))  # turned each way, and mirrored
    projection = load_file(training.encoder.out / "weights.safetensors")["projection.weight"]
    card = training.encoder.card
    assert card["parameters"] == sum(
        weights.numel() for weights in backbone.parameters()
    ) + projection.numel() + len(projection)
    assert card["operations"] == counter.get_total_flops() + 2 * projection.numel()
    text = (training.encoder.out / "card.md").read_text()
    assert (
        f"{card['parameters']:,}" in text
        and f"AUC {stored['held_out']['auc']:.4f}" in text
        and " ms " in text
    )


@pytest.mark.parametrize(("turn", "angles"), [(None, (12, -12)), (30, (30, -30)), (0, (0,))])
def test_a_stored_encoder_averages_turned_and_mirrored_views(tuned, ears, tmp_path, turn, angles):
    out = earsweep.fit(ears, model=tuned[1].model, turn=turn, out=tmp_path).out
    encoder = EncoderFolder(out).load()
    (branch,) = encoder.graph.branches
    pixels = pixels_of(ears)[:3]
    turned = [rotate(pixels.astype("f4"), a, (1, 2), reshape=False, order=1, mode="nearest") for a in angles]
    views = torch.tensor(np.concatenate([*turned, *(images[:, :, ::-1] for images in turned)]))
    expected = torch.cat(Branch(branch.model, branch.heads)(views), 1).unflatten(0, (-1, 3)).mean(0)
    np.testing.assert_allclose(torch.cat(branch(torch.tensor(pixels)), 1), expected, atol=2e-3)
    assert encoder.record["format_version"] == 3
    with pytest.raises(EarsweepError, match="turn was"):
        earsweep.fit(ears, model=tuned[1].model, turn=5, out=tmp_path)


def test_a_gpu_turns_images_as_the_cpu_does(gpu, tuned, own_ears):
    pixels, folder = pixels_of(own_ears), tuned[1].encoder.out
    on_cpu, on_gpu = (earsweep.Encoder(folder, device=name).embed(pixels) for name in ("cpu", "cuda"))
    assert (on_cpu * on_gpu).sum(1).min() > 0.999


@pytest.mark.parametrize(
    ("arch", "layers", "cells"),
    [("resnet18", ["layer2.1", "layer3.0", "layer3.1", "layer4.0"], 25), ("edgenext_xx_small", None, 16)],
)
def test_a_small_network_gives_up_layers_before_its_grid(own_ears, tmp_path, arch, layers, cells):
    job = SHORT | {"arch": arch, "size": None, "validation": 0}
    model = earsweep.train(own_ears, out=tmp_path, **job).trainings[0].model
    (branch,) = LearnedProjection(FitSettings(data=own_ears, model=(str(model),), out=tmp_path)).branches
    names = [head.layer.name for head in branch.heads]
    assert names == [f"backbone.{name}.add" for name in layers] if layers else len(names) == 2
    assert branch.heads[0].pooling.shape[1] == cells


def test_a_student_learns_its_teachers_features(tuned, tmp_path):
    data, teacher = tuned
    pixels = torch.from_numpy(pixels_of(data))
    job = SHORT | {"learning_rate": 3e-3, "seed": 1, "augment": "none", "validation": 0, "epochs": 3}

    def embed(model):
        return embeddings(load_network(str(model), None, False), pixels, torch.device("cpu"))

    alone = earsweep.train(data, out=tmp_path / "a", **job).trainings[0].model
    taught = earsweep.train(data, teacher=teacher.model, out=tmp_path / "b", **job).trainings[0].model
    teaching = Teacher(load_network(str(teacher.model), None, False))
    theirs = normalize(teaching(pixels)).numpy()
    scores = [(values @ values.T).ravel() for values in (theirs, embed(alone), embed(taught))]
    _, without, with_teacher = np.corrcoef(scores)[0]
    assert with_teacher > without + 0.05
    seen = [load_network(str(model), None, False).training.images for model in (teacher.model, taught)]
    assert seen[0] <= seen[1]
    with pytest.raises(EarsweepError, match="the teacher changed"):
        earsweep.train(data, out=tmp_path / "b", **job)
    with pytest.raises(EarsweepError, match="Give a checkpoint"):
        earsweep.train(data, teacher=teacher.model.parent, out=tmp_path / "c", **job)


def test_a_teachers_map_meets_the_students_position_by_position(tuned):
    data, teacher = tuned
    pixels, network = torch.from_numpy(pixels_of(data))[::20], load_network(str(teacher.model), None, False)
    branch = Teacher(network).branch
    (maps,) = branch.truncated(pixels, lambda _, activations: activations.clone())
    maps = maps.sign() * maps.abs().sqrt()
    maps -= maps.mean(0)
    targets = Teacher(network, maps.shape[2:])(pixels)
    loss = MapDistillationLoss(maps.shape[1], maps.shape[1])
    del loss.bridge[1]  # what is left standardises each channel
    assert loss(maps.flatten(2), targets) < 1 < 20 < loss(maps.flip(2).flatten(2), targets)
    larger = interpolate(maps, (7, 5), mode="bilinear").permute(0, 2, 3, 1).flatten(1)
    torch.testing.assert_close(Teacher(network, (7, 5))(pixels), larger, atol=1e-4, rtol=0)


def test_the_encoder_of_a_fine_tuned_network_weights_all_cells_alike(tuned):
    for head in EncoderFolder(tuned[1].encoder.out).load().graph.heads:
        cells = head.scale.view(-1, head.layer.channels)
        assert len(cells) > 1 and (cells == cells[0]).all()


def test_the_papers_config_leaves_out_awe_and_has_a_class_per_side(own_ears, ears, tmp_path):
    shutil.move(own_ears / "003", own_ears / "0101")
    shutil.move(own_ears / "004", own_ears / "0102")
    lines = (f"{f},{f.parent.name},{'LR'[f.stem == '1']}\n" for f in sorted(own_ears.glob("*/*")))
    (tmp_path / "set.csv").write_text("path,subject,side\n" + "".join(lines))
    small = {"archs": "vit-t", "rows": "resize", "size": 28, "epochs": 1, "repeats": 1}
    earsweep.run(
        ROOT / "configs/paw-vit.yaml", data=tmp_path / "set.csv", tests=ears, out=tmp_path / "t", **small
    )
    trained = record(tmp_path / "t/runs/vit-t-resize")
    assert (trained["images"], trained["classes"], trained["held_out"]) == (6, 4, 0)
    assert (trained["identity"]["orient"], trained["identity"]["augment"]) == ("none", ["none"])


def test_subjects_that_are_left_out_stay_out_of_the_encoder(ears, tmp_path):
    with pytest.raises(earsweep.EarsweepError, match="--leave-out 1-100 leaves no subject"):
        earsweep.train(ears, leave_out="1-100", out=tmp_path, **SHORT)
    (training,) = earsweep.train(ears, leave_out="2-5", fit=True, out=tmp_path, **SHORT).trainings
    assert (training.encoder.subjects, training.encoder.images) == (8, 40)


def test_each_step_in_mixed_precision_uses_the_current_weights(ears, tmp_path, monkeypatch):
    matches = []

    def check(module, inputs, output):
        if isinstance(module, torch.nn.Conv2d) and module.training and output.dtype == torch.bfloat16:
            expected = module._conv_forward(inputs[0], module.weight.detach().clone(), module.bias)
            matches.append(torch.equal(output, expected))

    monkeypatch.setattr(loop, "has_bfloat16", lambda device: True)
    with torch.nn.modules.module.register_module_forward_hook(check):
        earsweep.train(ears, out=tmp_path, learning_rate=0.01, **SHORT)
    assert matches and all(matches)
