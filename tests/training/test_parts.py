import pytest
import torch
from torch import nn

import earsweep
from earsweep import EarsweepError
from earsweep.features.checkpoint import read_checkpoint
from earsweep.features.network import Network
from earsweep.settings.training import TrainSettings
from earsweep.training.architectures import initial_network
from earsweep.training.loop import Schedule, _WithLoss
from earsweep.training.losses import CosFace, MiddleMap, PartLoss

LABELS, CLASSES = torch.tensor([3, 0, 3, 1]), torch.arange(4)


def network_of(arch, size=(96, 64)):
    return initial_network(TrainSettings(data="ears", out="run", arch=arch, size=size, random_weights=True))


def test_the_loss_of_parts_is_the_mean_of_each_parts_own():
    torch.manual_seed(0)
    joint, single = CosFace(7, 5, 10, 0.1, parts=3), CosFace(7, 5, 10, 0.1)
    values, sampled = torch.randn(4, 5, 3), torch.tensor([0, 1, 3, 6])
    losses = []
    for part in range(3):
        single.centres.data = joint.centres.data[..., part]
        losses.append(single(values[..., part], LABELS, sampled))
    torch.testing.assert_close(joint(values, LABELS, sampled), torch.stack(losses).mean())


@pytest.mark.parametrize(
    ("arch", "block"),
    [
        ("resnet18", "layer3.1"),
        ("edgenext_xx_small", "stages.2.blocks.4"),
        ("vit_tiny_patch16_224", "blocks.8"),
    ],
)
def test_parts_train_the_network_up_to_a_whole_block(arch, block):
    network = network_of(arch)
    module = network.module.train().requires_grad_()
    middle = MiddleMap(network)
    parts = PartLoss(middle, 4, 10, 0.1)
    assert middle.layer.name == f"backbone.{block}" and module.training
    values, maps = middle.run(module, torch.randn(4, 3, 96, 64))
    assert values.shape == (4, 512) and parts.head.centres.shape == (4, 128, 9)
    assert not any(part._forward_hooks for part in module.modules())
    parts(maps, LABELS, CLASSES).backward()
    reached = [name for name, weights in module.named_parameters() if weights.grad is not None]
    assert reached[-1].startswith(f"backbone.{block}.")


def test_the_share_divides_the_loss_between_the_embedding_and_the_parts():
    network, images = network_of("test_resnet", (48, 32)), torch.randn(4, 3, 48, 32)
    middle = MiddleMap(network)
    model = _WithLoss(network, 4, Schedule(1, 4, 1, 0, 10, 0.1, 1, (), 0, part_share=0.25), None, middle)
    values, maps = middle.run(model.module, images)
    of_parts = model.parts(maps, LABELS, CLASSES)
    expected = 0.75 * model.head(values, LABELS, CLASSES) + 0.25 * of_parts
    torch.testing.assert_close(model(images, LABELS, CLASSES, None), expected)


def test_only_fine_tuning_takes_parts_by_default_and_no_model_keeps_them(own_ears, tmp_path):
    job = {"arch": "test_resnet", "random_weights": True, "size": 28, "epochs": 1, "orient": "none"}
    cases = ({}, {"part_share": 0}, {"recipe": "paw-vit"}, {"arch": "vit-t", "recipe": "fine-tune"})
    outs = [earsweep.train(own_ears, out=tmp_path / str(k), **job | case).out for k, case in enumerate(cases)]
    lasts = [read_checkpoint(out / "last.pt") for out in outs]
    assert ["parts" in last["trainer"] for last in lasts] == [True, False, False, False]
    assert lasts[0]["state_dict_backbone"].keys() == lasts[1]["state_dict_backbone"].keys()


def test_a_network_without_a_map_is_refused():
    flat = Network("flat", nn.Sequential(nn.Flatten(), nn.Linear(48, 8)), 4, (0, 0, 0), (1, 1, 1))
    with pytest.raises(EarsweepError, match="Add --part-share 0"):
        MiddleMap(flat)
