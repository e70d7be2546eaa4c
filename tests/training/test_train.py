import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from PIL import Image

import earsweep
from earsweep import EarsweepError
from earsweep.features import pawvit
from earsweep.features.checkpoint import read_checkpoint
from earsweep.features.models import load_network
from earsweep.store.training import mean_and_margin
from earsweep.training.loop import Schedule, Trainer
from earsweep.training.losses import CosFace, sample_classes
from tests.support import ROOT, call, environment, need_weights, oval, python, read_csv, save

QUICK = {
    "arch": "test_resnet",
    "recipe": "paw-vit",
    "random_weights": True,
    "size": 32,
    "batch": 16,
    "device": "cpu",
}


def flags(settings):
    return [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, value in settings.items()
    ]


def weights(path):
    return read_checkpoint(path)["state_dict_backbone"]


def test_cosface_with_all_classes_matches_the_formula():
    torch.manual_seed(0)
    head, labels = CosFace(7, 5, 64, 0.4), torch.tensor([3, 0, 3, 6])
    values = torch.randn(4, 5, requires_grad=True)
    ours = head(values, labels, sample_classes(labels, 7, 1.0, torch.Generator()))

    terms = []
    for row, label in zip(values.double(), labels, strict=True):
        cosines = [row @ centre / row.norm() / centre.norm() for centre in head.centres.double()]
        powers = [torch.exp(64 * (cosine - 0.4 * (k == label))) for k, cosine in enumerate(cosines)]
        terms.append(-torch.log(powers[label] / sum(powers)))
    direct = sum(terms) / 4
    assert ours.item() == pytest.approx(direct.item(), rel=1e-5)
    for a, b in zip(
        *(torch.autograd.grad(loss, (values, head.centres)) for loss in (ours, direct)), strict=True
    ):
        torch.testing.assert_close(a, b, rtol=1e-3, atol=1e-3)


def test_sampling_keeps_the_batchs_classes_and_fills_up():
    labels = torch.tensor([90, 5, 5, 41])
    sampled = sample_classes(labels, 100, 0.3, torch.Generator())
    assert len(sampled) == 30 and {5, 41, 90} <= set(sampled.tolist()) and (sampled.diff() > 0).all()
    assert sample_classes(labels, 100, 0.01, torch.Generator()).tolist() == [5, 41, 90]


def test_the_rate_warms_up_and_decays():
    rates = [Schedule(1, 1, 2.0, 0, 1, 0, 1, (), 0).rate(step, 100) for step in range(100)]
    assert (rates[0], rates[9], rates[55], rates[99]) == pytest.approx((0.2, 2, 1, 2 / 90))


def test_training_learns_and_its_checkpoint_is_a_model(ears, tmp_path, device):
    settings = QUICK | {"epochs": 30, "learning_rate": 3e-3, "device": device}
    (trained,) = earsweep.train(ears, out=tmp_path / "t", **settings).trainings
    history = json.loads((tmp_path / "t/run.json").read_text())["history"]
    assert history[-1]["loss"] < 0.8 * history[0]["loss"] and trained.auc == max(
        entry["auc"] for entry in history
    )
    assert read_checkpoint(trained.model)["validation"]["epoch"] == trained.epoch
    assert earsweep.layers(trained.model)[-1].name == "embedding"
    last = tmp_path / "t/last.pt"
    assert (
        earsweep.sweep(ears, model=last, layers="embedding", norms="whole", out=tmp_path / "r").rows[0].auc
        > 0.7
    )
    assert (
        earsweep.extract(ears, model=last, layers="embedding", out=tmp_path / "x.zarr").bytes == 60 * 512 * 4
    )
    assert earsweep.fit(ears, model=last, out=tmp_path / "e").held_out["auc"] > 0.6


def test_a_transformers_model_is_fine_tuned_from_its_own_weights(own_ears, tmp_path):
    need_weights("facebook/dinov2-small")
    name, job = "hf:facebook/dinov2-small", {"size": 28, "epochs": 1, "device": "cpu"}
    (trained,) = earsweep.train(own_ears, arch=name, out=tmp_path, **job).trainings
    tuned, original = load_network(str(trained.model), None, False), load_network(name, 28, False)
    gap = (tuned.module.backbone.layernorm.weight - original.module.layernorm.weight).abs().max()
    assert 0 < gap < 0.01 and tuned.mean == original.mean
    assert earsweep.layers(trained.model)[-1].name == "embedding"


def test_no_batch_is_a_single_image(ears, tmp_path):
    for batch in (59, 1):
        result = earsweep.train(
            ears, out=tmp_path / str(batch), **QUICK | {"batch": batch}, epochs=1, validation=0
        )
        assert result.trainings[0].auc is None and result.trainings[0].model.exists()


def test_a_checkpoint_carries_its_preprocessing(own_ears, tmp_path):
    for file in own_ears.glob("*/*"):
        save(
            file, np.where(np.arange(112)[:, None] < 40, 255, np.asarray(Image.open(file).resize((112, 112))))
        )  # a side
        save(tmp_path / "masks" / file.relative_to(own_ears).with_suffix(".png"), oval())
    job = {"masks": tmp_path / "masks", "random_weights": True}
    model = (
        earsweep.train(
            own_ears, arch="vit-t", epochs=1, size=56, align="fan", orient="auto", out=tmp_path / "t", **job
        )
        .trainings[0]
        .model
    )
    assert {"feature.3.weight", "mask_token", "blocks.11.attn.qkv.weight"} <= set(weights(model))
    assert load_network(str(model), None, False).preprocessing.axis.norm() == pytest.approx(1)
    (row,) = earsweep.sweep(
        own_ears,
        model=model,
        layers="embedding",
        norms="whole",
        include_training=True,
        out=tmp_path / "r",
        **job,
    ).rows
    assert (row.align, row.orient, row.random_weights) == ("fan", "auto", False)
    encoder = earsweep.fit(own_ears, model=model, out=tmp_path / "e", **job).out
    assert earsweep.embed(own_ears, encoder=encoder, masks=job["masks"], out=tmp_path / "t.npz").images == 12


@pytest.mark.parametrize("recipe", [{"augment": "shift,colour,erase"}, {"recipe": "fine-tune"}], ids=str)
def test_a_killed_training_resumes_to_the_same_weights(ears, tmp_path, recipe):
    settings = QUICK | {"epochs": 12} | recipe
    command = [sys.executable, "-m", "earsweep", "train", ears, *flags(settings), "--out", tmp_path / "a"]
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(torch.get_num_threads()))
    with subprocess.Popen(command, env=environment(**threads)) as child:
        while not (tmp_path / "a/last.pt").exists() and child.poll() is None:
            time.sleep(0.005)
        child.send_signal(signal.SIGKILL)
    assert 0 < len(read_checkpoint(tmp_path / "a/last.pt")["history"]) < 12
    for name in "ab":
        earsweep.train(ears, out=tmp_path / name, **settings)
    for name in ("last.pt", "model.pt"):
        torch.testing.assert_close(
            weights(tmp_path / "a" / name), weights(tmp_path / "b" / name), rtol=0, atol=0
        )


def test_two_processes_train_and_agree(ears, tmp_path):
    """`train` itself compares the processes' weights, and fails if they differ."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    job = [
        "-m",
        "earsweep",
        "train",
        ears,
        *flags(QUICK | {"recipe": "fine-tune", "orient": "none"}),
        "--augment=mirror",  # so few steps learn nothing from turned and blurred images
        "--epochs=6",
        "--repeats=2",
        "--out",
        tmp_path,
        "--json",
    ]
    done = python(*launch, *job, env={"GLOO_SOCKET_IFNAME": "lo"}, timeout=300)
    assert done.returncode == 0, done.stderr
    assert [each["seed"] for each in json.loads(done.stdout)["trainings"]] == [0, 1]
    record = json.loads((tmp_path / "run.json").read_text())
    assert record["processes"] == 2 and record["history"][-1]["loss"] < record["history"][0]["loss"]


def test_a_nan_loss_stops_with_the_last_checkpoint_intact(ears, tmp_path, monkeypatch):
    real = Trainer.epoch

    def poisoned(self, number, advance):
        if number == 2:
            self._unwrapped.head.centres.data.fill_(torch.nan)
        return real(self, number, advance)

    monkeypatch.setattr(Trainer, "epoch", poisoned)
    assert "NaN in epoch 3" in call("train", ears, *flags(QUICK), "--out", tmp_path, code=2).stderr
    assert len(read_checkpoint(tmp_path / "last.pt")["history"]) == 2
    assert all(tensor.isfinite().all() for tensor in weights(tmp_path / "last.pt").values())


def insightface_vit(width=32, patch=9, depth=2):
    """The names and shapes of an `arcface_torch` ViT, written out."""
    tokens = (112 // patch) ** 2
    shapes = {
        "pos_embed": (1, tokens, width),
        "mask_token": (1, 1, width),
        "patch_embed.proj.weight": (width, 3, patch, patch),
    }
    shapes |= dict.fromkeys(("patch_embed.proj.bias", "norm.weight", "norm.bias"), (width,))
    for block in (f"blocks.{number}" for number in range(depth)):
        shapes |= {
            f"{block}.{name}": (width,)
            for name in [
                "norm1.weight",
                "norm1.bias",
                "norm2.weight",
                "norm2.bias",
                "attn.proj.bias",
                "mlp.fc2.bias",
            ]
        }
        shapes |= {
            f"{block}.attn.qkv.weight": (3 * width, width),
            f"{block}.attn.proj.weight": (width, width),
        }
        shapes |= {
            f"{block}.mlp.fc1.weight": (4 * width, width),
            f"{block}.mlp.fc1.bias": (4 * width,),
            f"{block}.mlp.fc2.weight": (width, 4 * width),
        }
    shapes |= {"feature.0.weight": (width, tokens * width), "feature.2.weight": (512, width)}
    for number, size in ((1, width), (3, 512)):
        shapes |= {
            f"feature.{number}.{name}": (size,) for name in ("weight", "bias", "running_mean", "running_var")
        }
    torch.manual_seed(0)
    return {
        name: torch.rand(shape) + 0.5 if "var" in name else 0.3 * torch.randn(shape)
        for name, shape in shapes.items()
    }


def plain_vit(w, images):
    f = torch.nn.functional

    def affine(function, values, name, *more):
        return function(values, *more, w[f"{name}.weight"], w.get(f"{name}.bias"))

    x = (
        f.conv2d(images, w["patch_embed.proj.weight"], w["patch_embed.proj.bias"], 9).flatten(2).mT
        + w["pos_embed"]
    )
    for block in ("blocks.0", "blocks.1"):
        mixed = affine(f.linear, affine(f.layer_norm, x, f"{block}.norm1", (32,)), f"{block}.attn.qkv")
        q, k, v = mixed.unflatten(2, (3, 8, 4)).permute(2, 0, 3, 1, 4)
        x = x + affine(
            f.linear, ((q @ k.mT / 2).softmax(3) @ v).transpose(1, 2).flatten(2), f"{block}.attn.proj"
        )
        hidden = affine(f.linear, affine(f.layer_norm, x, f"{block}.norm2", (32,)), f"{block}.mlp.fc1")
        x = x + affine(f.linear, hidden.clamp(0, 6), f"{block}.mlp.fc2")
    x = affine(f.layer_norm, x, "norm", (32,)).flatten(1)
    for linear, norm in (("feature.0", "feature.1"), ("feature.2", "feature.3")):
        x = (affine(f.linear, x, linear) - w[f"{norm}.running_mean"]) / (
            w[f"{norm}.running_var"] + 2e-5
        ).sqrt()
        x = x * w[f"{norm}.weight"] + w[f"{norm}.bias"]
    return x


@pytest.mark.parametrize("wrap", [dict, lambda bare: {"epoch": 3, "state_dict_backbone": bare}])
def test_an_insightface_vit_loads_and_computes_as_defined(tmp_path, wrap):
    torch.save(wrap(theirs := insightface_vit()), tmp_path / "model.pt")
    network, images = load_network(str(tmp_path / "model.pt"), None, False), torch.randn(2, 3, 112, 112)
    assert (network.size, network.mean, network.std) == (112, (0.5,) * 3, (0.5,) * 3)
    torch.testing.assert_close(network.module(images), plain_vit(theirs, images), rtol=1e-3, atol=1e-3)


def test_an_insightface_iresnet_loads_and_exports(tmp_path):
    own = pawvit.IResNet([1, 2, 1, 1], 16).state_dict()
    assert sum(p.numel() for p in pawvit.IResNet([2, 2, 2, 2]).parameters()) == 24_025_600  # their r18
    torch.save(
        {"module." + name.replace("embedding", "features"): value for name, value in own.items()},
        tmp_path / "r.pth",
    )
    found = earsweep.layers(tmp_path / "r.pth")
    assert (found[-1].name, found[-1].shape) == ("embedding", (16,)) and "layer2.1.add" in [
        layer.name for layer in found
    ]
    assert earsweep.export(tmp_path / "r.pth", out=tmp_path / "r.onnx").sizes == [112]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_faulty_checkpoints_are_refused(tmp_path):
    wrong = insightface_vit() | {"blocks.1.mlp.fc1.bias": torch.zeros(7), "norm.bias": torch.zeros(1)}
    for content, cause in (
        (wrong, r"`blocks.1.mlp.fc1.bias` has the shape \[7\] in the file, and has the shape \[128\]"),
        ({"weight": torch.zeros(1)}, "is no checkpoint"),
        ({"trap": Trap(str(tmp_path / "ran"))}, "can run code"),
        ({"format": "earsweep checkpoint", "format_version": 99}, "Upgrade"),
    ):
        torch.save(content, tmp_path / "model.pt")
        with pytest.raises(EarsweepError, match=cause):
            earsweep.layers(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


def test_the_papers_config_gives_its_table_and_refuses_shared_images(own_ears, ears, tmp_path, caplog):
    data = shutil.copytree(own_ears, tmp_path / "set")
    lines = [
        "path,subject,mask,landmarks",
        *(f"{f},{f.parent.name},m.png,l.txt" for f in sorted(data.glob("*/*"))),
    ]
    save(tmp_path / "m.png", oval(96, 136))
    (tmp_path / "l.txt").write_text("20 20\n60 25\n55 80\n22 75\n")
    (tmp_path / "set.csv").write_text("\n".join(lines))
    small = {
        "archs": "test_resnet",
        "epochs": 1,
        "repeats": 2,
        "orient": "none",
        "size": 32,
        "random_weights": True,
    }
    job = {"data": tmp_path / "set.csv", "out": tmp_path / "out", **small}
    job["leave_out"] = "0-0"
    with pytest.raises(EarsweepError, match="needs landmarks"):
        earsweep.run(ROOT / "configs/paw-vit.yaml", tests=ears, **job)
    with pytest.raises(EarsweepError, match="trained on the people of 12 of these 12 images"):
        earsweep.run(ROOT / "configs/paw-vit.yaml", tests=job["data"], **job)
    earsweep.run(ROOT / "configs/paw-vit.yaml", tests=job["data"], include_training=True, **job)
    table, cells = (read_csv(tmp_path / "out/tables" / name) for name in ("table-1.csv", "trainings.csv"))
    assert len(table) == 6 and len(cells) == 12 and "12 images are of people whom" in caplog.text
    assert table[0]["AUC on set"].startswith(f"{np.mean([float(cell['auc']) for cell in cells[:2]]):.4f} ±")
    model = tmp_path / "out/runs/test_resnet-union/seed-1/model.pt"
    (row,) = earsweep.sweep(
        job["data"], model=model, layers="embedding", norms="whole", include_training=True, out=tmp_path / "r"
    ).rows
    assert row.auc == pytest.approx(float(cells[9]["auc"]), abs=0.002)
    assert mean_and_margin([1, 2, 3]) == pytest.approx((2, 2.4841), abs=1e-4)
    stored = json.loads((marker := tmp_path / "out/run.json").read_text())
    for cell in stored["cells"]:
        del cell["epochs"]  # as in an older table
    marker.write_text(json.dumps(stored))
    assert "images for 1 epochs" in earsweep.report(tmp_path / "out").read_text()
