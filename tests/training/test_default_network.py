"""`train` and `fit` with no flags, on the published ConvNeXt."""

import json

import numpy as np
import pytest
import torch

import earsweep
from earsweep.data.synthetic import write_ears
from earsweep.encoder.folder import EncoderFolder
from earsweep.encoder.learned import LearnedProjection
from earsweep.features.models import load_network
from earsweep.settings.encoding import FitSettings
from earsweep.settings.shared import BACKBONE, STUDENT
from earsweep.settings.training import TrainSettings
from earsweep.training.recipes import apply_recipe
from tests.support import need_weights


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    need_weights(f"timm/{BACKBONE}")
    home = tmp_path_factory.mktemp("default")
    data = write_ears(home / "ears", 4, 3)
    return data, earsweep.train(data, epochs=1, orient="none", validation=0, fit=True, out=home / "t")


def test_it_learns_in_its_middle_stages_and_stores_no_last_one(trained):
    identity = json.loads((trained[1].out / "run.json").read_text())["identity"]
    settings = [identity[name] for name in ("arch", "recipe", "size", "batch", "learning_rate")]
    assert settings == [BACKBONE, "fine-tune", [128, 80], 32, 7e-4]
    before = load_network(BACKBONE, None, False).module.state_dict()
    after = load_network(str(trained[1].trainings[0].model), None, False).module.backbone.state_dict()
    changed = {name[:8] for name, weights in after.items() if not torch.equal(weights, before[name])}
    assert changed == {"stages.1", "stages.2", "stages.3"}
    assert sum(weights.numel() for name, weights in after.items() if name.startswith("stages.3")) == 2 * 384


def test_its_encoder_ends_before_the_last_blocks_and_exports(trained, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    folder = trained[1].trainings[0].encoder.out
    heads = json.loads((folder / "encoder.json").read_text())["models"][0]["heads"]
    assert len(heads) == 3 and heads[-1]["layer"] == "backbone.stages.2.blocks.6"
    pixels = np.random.default_rng(0).integers(256, size=(2, 128, 80, 3), dtype=np.uint8)
    session = onnxruntime.InferenceSession(earsweep.export(folder, out=tmp_path / "e.onnx").out)
    ours = earsweep.Encoder(folder).embed(pixels)
    np.testing.assert_allclose(session.run(["template"], {"pixels": pixels})[0], ours, atol=1e-4)


def test_its_student_is_the_compact_network_with_an_encoder_under_two_million_parameters(
    trained, tmp_path, device
):
    need_weights(f"timm/{STUDENT}")
    data, teacher = trained[0], trained[1].trainings[0].model
    settings, _ = apply_recipe(TrainSettings(data=data, teacher=teacher, out=tmp_path))
    recipe = settings.arch, settings.size, settings.epochs, settings.batch, settings.learning_rate
    assert recipe == (STUDENT, (128, 80), 40, 32, 2e-3)
    job = {"epochs": 1, "orient": "none", "validation": 0, "decoder": "pillow", "device": str(device)}
    encoder = earsweep.train(data, teacher=teacher, fit=True, out=tmp_path, **job).trainings[0].encoder
    (head,) = EncoderFolder(encoder.out).load().graph.heads
    assert head.layer.name == "backbone.stages.2.blocks.4"
    # So few images give a short template. The longest one has its own share of the weights.
    longest = LearnedProjection(FitSettings(data=data, model=(str(tmp_path / "model.pt"),), out=tmp_path))
    values = longest._max_length(head.width)
    assert values >= 256 and head.layer.learnables + (head.width + 1) * values < 2_000_000


def test_a_student_learns_its_teachers_map_without_the_parts_loss(trained, tmp_path):
    need_weights(f"timm/{STUDENT}")
    data, teacher = trained[0], trained[1].trainings[0].model
    job = {"epochs": 12, "size": "64x48", "orient": "none", "validation": 0, "augment": "none"}
    earsweep.train(data, teacher=teacher, part_share=0, out=tmp_path, **job)
    losses = [epoch["loss"] for epoch in json.loads((tmp_path / "run.json").read_text())["history"]]
    assert losses[0] == pytest.approx(100, abs=8) and losses[-1] < 70  # 100 times the cosine distance


def test_a_gpu_trains_its_checkpoint_further(gpu, trained, tmp_path):
    data, first = trained[0], trained[1].trainings[0].model
    job = {"epochs": 1, "validation": 0, "decoder": "pillow", "device": "cuda"}
    second = earsweep.train(data, arch=str(first), out=tmp_path, **job).trainings[0].model
    a, b = (load_network(str(model), None, False).module.backbone for model in (first, second))
    assert torch.equal(a.stem[0].weight, b.stem[0].weight)
    assert not torch.equal(a.stages[2].blocks[8].gamma, b.stages[2].blocks[8].gamma)


@pytest.mark.parametrize(("align", "size"), [(None, (144, 96)), ("eye", 128), ("fan", 128)])
def test_fit_takes_a_tall_input_for_ears_and_a_square_one_for_eyes_and_fans(tmp_path, align, size):
    settings = FitSettings(data=tmp_path, align=align, random_weights=True, out=tmp_path)
    (branch,) = LearnedProjection(settings).branches
    assert (branch.model.name, branch.model.size, len(branch.heads)) == (BACKBONE, size, 4)
