import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from earsweep.core.cuda_graph import Replayed
from earsweep.core.device import move_module
from earsweep.features.capture import Capture, TracedNetwork
from earsweep.features.models import load_network
from earsweep.features.truncated import TruncatedModel
from tests.support import TinyNet

CUDA = torch.device("cuda:0")


def traced(model, size=24):
    return TracedNetwork(load_network(model, size, True))


def noise(count, size=24):
    return torch.randint(256, (count, size, size, 3), dtype=torch.uint8)


def kept(_, activations):
    return activations.clone()


def with_hooks(model, layers, pixels):
    found = {}
    capture = Capture(model.network, model.trace.locations)
    capture.forward(layers, model.network.normalise(pixels), lambda key, x: found.update({key: x.clone()}))
    return [found[layer] for layer in layers]


def assert_replays(model, layers):
    truncated = TruncatedModel(model, layers)
    assert truncated.is_recorded
    pixels = noise(5, model.size)
    expected = with_hooks(model, layers, pixels)
    assert_close(truncated(pixels, kept), expected, atol=1e-4, rtol=1e-3)
    assert_close(copy.deepcopy(truncated)(pixels[:1], kept), [x[:1] for x in expected], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext", "swin_tiny_patch4_window7_224"])
def test_timm_models_replay_at_any_batch_size(name):
    model = traced(name, 64)
    assert_replays(model, model.layers[2:100:7])


@pytest.mark.parametrize("name", ["Dinov2", "ViT"])
def test_transformers_models_replay(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = getattr(transformers, f"{name}Config")(image_size=24, patch_size=8, **sizes)
    model = traced(getattr(transformers, f"{name}Model")(config))
    assert_replays(model, model.layers)


@pytest.mark.parametrize("bgr", [False, True])
def test_a_layer_is_handed_over_before_it_is_overwritten(bgr):
    model = TracedNetwork(replace(load_network(TinyNet(), 24, False), bgr=bgr))
    assert_replays(model, [*model.layers[::-1], model.layers[0]])


def normed():
    parts = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 99, 1))
    parts(torch.randn(8, 3, 9, 9) * 3 + 1)
    return traced(parts)


@pytest.mark.parametrize(("names", "folded"), [("2", True), ("02", False)])
def test_a_batch_norm_is_folded_unless_its_input_is_a_layer(names, folded):
    model = normed()
    layers = [model.layer(name) for name in names]
    assert_replays(model, layers)
    assert ("batch_norm" not in TruncatedModel(model, layers).network.code) == folded


def test_only_the_weights_that_run_are_moved_and_the_original_stays(gpu):
    model = normed()
    before = model.network.fingerprint()
    truncated = copy.deepcopy(TruncatedModel(model, [model.layer("2")]))
    truncated.set_precision("fp16")
    move_module(truncated, CUDA)
    weight, bias = sorted(truncated.network.buffers(), key=torch.numel, reverse=True)
    assert (weight.shape, weight.dtype, bias.device) == ((4, 3, 3, 3), torch.float16, CUDA)
    assert weight.is_contiguous(memory_format=torch.channels_last) and not gpu.counts["host waits"]
    assert truncated.model is model and model.network.fingerprint() == before
    assert {(x.device.type, x.dtype) for x in model.network.module.parameters()} == {("cpu", torch.float32)}
    with pytest.raises(ValueError, match="already rounded"):
        truncated.set_precision("fp32")


class Custom(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.conv, self.step = nn.Conv2d(3, 4, 3), step

    def forward(self, images):
        return self.step(self.conv(images))


def test_sizes_and_devices_follow_the_input(device):
    def step(x):
        padded = torch.zeros(2 * len(x), 4, device=x.device)
        padded[: len(x)] = x.mean((2, 3), keepdim=True).squeeze()
        return padded[: len(x)].T.T + torch.arange(4.0, device=x.device)

    model, pixels = traced(Custom(step)), noise(7)
    truncated = move_module(TruncatedModel(model, model.layers[-1:]), device)
    (expected,) = with_hooks(model, model.layers[-1:], pixels)
    for count in (1, 7):
        assert_close(truncated(pixels[:count].to(device), kept)[0].cpu(), expected[:count])


@pytest.mark.parametrize(
    "step",
    [lambda x: x if x.max() > 1e3 else -x, lambda x: x * (len(x) + 1), lambda x: x + 1 if len(x) > 2 else x],
)
def test_a_model_that_cannot_be_recorded_runs_with_hooks_on_a_copy(step, device):
    model, pixels = traced(Custom(step)), noise(4)
    truncated = move_module(copy.deepcopy(TruncatedModel(model, model.layers[-1:])), device)
    assert not truncated.is_recorded
    expected = with_hooks(model, model.layers[-1:], pixels)[0]
    assert_close(truncated(pixels.to(device), kept)[0].cpu(), expected, atol=1e-4, rtol=1e-4)
    truncated.set_precision("bf16")
    assert_close(truncated(pixels.to(device), kept)[0].cpu(), expected, atol=0.1, rtol=0.1)
    assert model.network.module.conv.weight.dtype == torch.float32


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
@pytest.mark.parametrize(("precision", "limit"), [("tf32", 5e-3), ("fp16", 5e-3), ("bf16", 5e-2)])
def test_the_network_alone_runs_in_the_precision(name, precision, limit, device):
    def reduce(_, activations):
        assert activations.dtype == torch.float32 and not torch.is_autocast_enabled(device.type)
        assert torch.backends.cuda.matmul.fp32_precision != "tf32"
        return activations.clone()

    model, pixels = traced(name, 32), noise(2, 32).to(device)
    truncated = move_module(TruncatedModel(model, model.layers[-1:]), device)
    with torch.autocast(device.type, torch.bfloat16):
        (exact,) = truncated(pixels, reduce)
    truncated.set_precision(precision)
    error = float((truncated(pixels, reduce)[0] - exact).norm() / exact.norm())
    assert error == 0 if (precision, device.type) == ("tf32", "cpu") else 0 < error < limit


@pytest.mark.gpu
def test_threads_with_different_precisions_do_not_disturb_each_other():
    model, pixels = traced(TinyNet()), noise(3).to(CUDA)
    models = [move_module(TruncatedModel(model, model.layers[-1:]), CUDA) for _ in range(3)]
    for each, precision in zip(models, ("fp32", "tf32", "fp16"), strict=True):
        each.set_precision(precision)
    expected = [each(pixels, kept) for each in models]
    with ThreadPoolExecutor(4) as pool:
        assert_close(
            list(pool.map(lambda each: each(pixels, kept), models * 20)), expected * 20, atol=0, rtol=0
        )


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_a_cuda_graph_gives_the_eager_values_and_counts_its_images(precision, gpu):
    model = traced("test_vit", 32)
    truncated = move_module(TruncatedModel(model, model.layers[-1:]), CUDA)
    truncated.set_precision(precision)
    run = Replayed(lambda pixels: truncated(pixels, kept)[0], CUDA)
    run(noise(3, 32).to(CUDA))
    pixels = noise(3, 32).to(CUDA)
    gpu.counts.clear()
    found = run(pixels)
    assert gpu.counts == {"launches": 3, "graph replays": 1, "image runs": 3}
    assert torch.equal(found, truncated(pixels, kept)[0])
