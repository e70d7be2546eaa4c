from functools import partial

import numpy as np
import pytest
import torch
import torchvision
import yaml
from torch import nn

import earsweep
from earsweep import EarsweepError
from earsweep.features.capture import DTYPES, TracedNetwork
from earsweep.features.layer import select_layers
from earsweep.features.models import load_network
from tests.support import ROOT, TinyNet

assert_close = partial(torch.testing.assert_close, rtol=1e-3, atol=1e-4)


class Traced:
    def __init__(self, model, size=None):
        self.network = load_network(model, size, random_weights=True)
        for part in self.network.module.modules():
            if isinstance(part, nn.BatchNorm2d):  # timm starts each residual branch at zero
                part.weight.fill_(0.7)
        self.model = TracedNetwork(self.network)
        self.trace = self.model.trace
        self.layers = {layer.name: layer for layer in self.trace.layers}
        self.listed = [layer.name for layer in self.trace.layers if layer.listed]
        side = self.network.size
        self.pixels = torch.randint(
            256, (2, side, side, 3), generator=torch.manual_seed(1), dtype=torch.uint8
        )
        self.images = self.network.normalise(self.pixels).contiguous()

    def capture(self, names, samples=(0, 1)):
        taken = {}
        source = self.model.source(self.pixels, torch.device("cpu"), "fp32")
        layers = [self.layers[name] for name in names]
        source.feed(layers, np.array(samples), 0, lambda layer, _, x: taken.update({layer.name: x.clone()}))
        return taken


def test_every_layer_survives_in_place_operations():
    traced = Traced(TinyNet(), 24)
    expected = TinyNet().plain_layers(traced.images)
    assert traced.listed == list(expected)
    assert_close(traced.capture(traced.listed), expected)


def test_a_pass_stops_at_its_deepest_layer_and_leaves_no_hooks():
    traced, calls = Traced(TinyNet(), 24), []
    traced.network.module.head.register_forward_pre_hook(lambda *_: calls.append(1))
    traced.capture(["stem", "add"])
    assert not calls and not any(part._forward_hooks for part in traced.network.module.modules())


def test_the_callers_module_is_left_as_it_was():
    module = TinyNet().double().train()
    earsweep.layers(module, size=24)
    assert module.training and module.stem.weight.requires_grad and module.stem.weight.dtype == torch.float64


def test_a_container_names_its_output_but_globs_skip_it():
    traced = Traced(TinyNet(), 24)
    assert traced.layers["head"].tensor == traced.layers["head.3"].tensor
    chosen = select_layers(traced.trace.layers, ["h*", "stem", "head.2"], "net")
    assert [layer.name for layer in chosen] == ["stem", "head.0", "head.1", "head.2", "head.3"]
    with pytest.raises(EarsweepError, match=r"no layer `stern`\. Nearest: stem"):
        select_layers(traced.trace.layers, ["stern"], "net")


@pytest.mark.parametrize(
    ("config", "layer", "learnables", "shape", "channels", "count"),
    [
        ("resnet18", "layer4.0.act1", 3_963_456, (512, 7, 7), 512, 68),
        ("resnet50", "layer4.0.act2", 11_428_928, (512, 7, 7), 512, 174),
        ("resnet101", "layer4.0", 33_574_976, (2048, 7, 7), 2048, 344),
        ("vit-tiny", "blocks.4.mlp.fc1", 2_335_296, (577, 768), 768, 111),
        ("vit-small", "blocks.5.mlp.fc1", 10_573_824, (577, 1536), 1536, 111),
        ("vit-base", "blocks.5.norm2", 38_839_296, (577, 768), 768, 111),
    ],
)
def test_the_papers_six_networks(config, layer, learnables, shape, channels, count):
    settings = yaml.safe_load((ROOT / "configs" / f"{config}.yaml").read_text())
    traced = Traced(settings["model"], settings["size"])
    found, module = traced.layers[layer], traced.network.module
    assert (found.learnables, found.shape, found.channels) == (learnables, shape, channels)
    assert [traced.layers[name].depth for name in traced.listed] == list(range(1, count + 1))
    assert traced.trace.layers[-1].learnables == sum(p.numel() for p in module.parameters())

    if config.startswith("resnet"):
        last = "bn2" if config == "resnet18" else "bn3"
        taken = traced.capture(
            ["layer1", f"layer2.0.{last}", "layer2.0.downsample", "layer2.0.add", "layer2.0"]
        )
        assert_close(taken["layer2.0.add"], taken[f"layer2.0.{last}"] + taken["layer2.0.downsample"])
        assert_close(taken["layer2.0"], module.layer2[0](taken["layer1"]))
        assert taken["layer2.0.add"].min() < 0
    else:
        taken = traced.capture(["blocks.0", "blocks.1.attn.proj", "blocks.1.add", "blocks.1.add#2"])
        assert_close(taken["blocks.1.add"], taken["blocks.0"] + taken["blocks.1.attn.proj"])
        assert_close(taken["blocks.1.add#2"], module.blocks[1](taken["blocks.0"]))


@pytest.mark.parametrize(
    ("model", "size", "channels"),
    [
        ("convnext_atto", 192, {"stages.0.blocks.0.conv_dw": 40, "stem.1": 40, "stages.0.blocks.0.add": 40}),
        ("convnext_tiny", 64, {"stages.0.blocks.0.norm": 96, "stages.0.blocks.0.mlp.act": 384}),
        (
            "swin_tiny_patch4_window7_224",
            224,
            {"layers.0.blocks.1.attn.qkv": 288, "layers.0.blocks.1.add": 96},
        ),
        ("mixer_s32_224", 224, {"blocks.0.add": 512, "blocks.0.add#2": 512}),
        ("efficientnet_b0", 64, {"blocks.1.1.add": 24, "blocks.1.1.se": 144}),
        ("vit_tiny_patch16_224", 96, {"patch_embed": 192, "blocks.0.attn.qkv": 576, "pos_drop": 192}),
    ],
)
def test_channels_come_from_the_model_and_rows_belong_to_images(model, size, channels):
    traced = Traced(model, size)
    assert {name: traced.layers[name].channels for name in channels} == channels
    both, second = traced.capture(traced.listed), traced.capture(traced.listed, [1])
    assert_close({name: values[1:] for name, values in both.items()}, second, atol=1e-3)


def test_a_module_that_is_called_twice_gets_two_names():
    listed = Traced(torchvision.models.resnet18(), 32).listed
    assert [name.removeprefix("layer1.0.") for name in listed if name.startswith("layer1.0.")] == (
        ["conv1", "bn1", "relu", "conv2", "bn2", "add", "relu#2"]
    )


def test_sequence_first_tensors_functional_outputs_and_squeeze():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Conv2d(3, 8, 4, 4)
            self.encoder = nn.TransformerEncoderLayer(8, 2, 16)

        def forward(self, images):
            tokens = self.embed(images).contiguous().view(len(images), 8, 9).permute(2, 0, 1)
            return self.encoder(tokens).mean(0, keepdim=True).squeeze().tanh()

    traced = Traced(Net(), 12)  # 9 tokens, so that the sequence axis divides by the probe's 3 too
    assert (traced.layers["encoder.add#2"].shape, traced.layers["encoder.add#2"].channels) == ((9, 8), 8)
    assert traced.listed[-1] == "output"
    assert_close(traced.capture(["output"], [1])["output"], traced.network.module(traced.images)[1:])


def test_outputs_that_are_random_are_no_layers(caplog):
    class Noise(nn.Module):
        def forward(self, values):
            return values * torch.rand_like(values)

    assert Traced(nn.Sequential(nn.Conv2d(3, 4, 1), Noise()), 8).listed == ["0"]
    assert "differ between two copies" in caplog.text


@pytest.mark.parametrize("family", ["ViT", "Dinov2", "CLIP", "ResNet"])
def test_transformers_models_load_and_give_their_own_outputs(family, tmp_path):
    transformers = pytest.importorskip("transformers")
    small = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    vision = small | {"image_size": 32, "patch_size": 8}
    options = {
        "CLIP": {"vision_config": vision, "text_config": small},
        "ResNet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    }.get(family, vision)
    kind = "Model" if family == "CLIP" else "ForImageClassification"
    getattr(transformers, family + kind)(getattr(transformers, f"{family}Config")(**options)).save_pretrained(
        tmp_path
    )
    (tmp_path / "preprocessor_config.json").write_text('{"size": 48, "image_mean": [0.1, 0.2, 0.3]}')

    network = load_network(f"hf:{tmp_path}", None, random_weights=False)
    assert (network.size, network.mean) == (48, (0.1, 0.2, 0.3))
    assert family != "ViT" or network.module.pooler is None  # the checkpoint has none to load
    traced = Traced(f"hf:{tmp_path}")
    assert sum(traced.layers[name].kind == "Add" for name in traced.listed) == (
        2 if family == "ResNet" else 4
    )
    own = traced.network.module(traced.images, **traced.network.arguments).last_hidden_state
    assert traced.layers["output"].channels == 16
    assert_close(traced.capture(["output"])["output"], own)


@pytest.mark.parametrize(
    ("model", "size", "cause"),
    [
        ("resnet81", None, r"Unknown model `resnet81`\. Nearest: resnet"),
        ("resnet18.a1_in1", None, r"Nearest: resnet18\.a1_in1k"),
        ("vit_tiny_patch16_224", 8, "Try another --size"),
        (nn.Conv2d(1, 2, 3), 8, "does not run on 8 x 8 RGB"),
    ],
)
def test_a_model_that_cannot_run_is_refused(model, size, cause):
    with pytest.raises(EarsweepError, match=cause):
        earsweep.layers(model, size=size)


@pytest.mark.gpu
@pytest.mark.parametrize("home", ["cpu", "cuda:0"])
@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
def test_activations_arrive_channels_last_on_a_gpu_wherever_the_pixels_lie(home, precision):
    traced, gpu, seen = Traced(TinyNet(), 24), torch.device("cuda:0"), {}
    source = traced.model.source(traced.pixels.to(home), gpu, precision)
    layers = [traced.layers[name] for name in traced.listed]
    source.feed(layers, np.arange(2), 0, lambda layer, _, x: seen.update({layer.name: x.clone()}))
    assert [(x.device, x.dtype) for x in seen.values()] == [(gpu, DTYPES[precision])] * 8
    assert seen["add"].is_contiguous(memory_format=torch.channels_last)
    found = {name: values.float().cpu() for name, values in seen.items()}
    assert_close(found, TinyNet().plain_layers(traced.images), atol=1e-4 if precision == "fp32" else 1e-2)


def test_batch_norms_and_activations_are_known_to_follow_from_their_inputs():
    hooked = nn.BatchNorm2d(4)
    hooked.register_forward_hook(lambda module, inputs, output: output + 1)
    parts = [nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), hooked, nn.GELU(), nn.Softmax(1)]
    traced = Traced(nn.Sequential(*parts), 8)
    names = {traced.layers[name].tensor: name for name in traced.listed}
    found = {names[tensor]: names[each.parent] for tensor, each in traced.trace.derivations.items()}
    assert found == {"1": "0", "2": "1", "4": "3"}
