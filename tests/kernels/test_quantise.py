import numpy as np
import pytest
import torch

from earsweep.core.ops import choose_op
from earsweep_kernels.product import INT8_BLOCK, product_torch, tile_error
from earsweep_kernels.quantise import quantise_torch, rescale_torch


def near_a_mean(count, length):
    random = np.random.default_rng(length)
    values = random.random(length) + random.normal(size=(count, length)) * random.random((count, 1))
    return torch.tensor(values / length**0.5).half()


def quantised(quantise, templates, mean, dtype):
    codes = templates.new_ones(len(templates), -(-len(mean) // 16) * 16, dtype=dtype)
    factors = mean.new_empty(len(templates), 2)
    quantise(templates, mean, codes, factors)
    return codes, factors


@pytest.mark.quick
@pytest.mark.parametrize("length", [1, 40, 3000])
def test_the_twin_rounds_to_the_nearest_code(length):
    templates = near_a_mean(300, length)
    mean = templates[:9].float().mean(0)
    codes, factors = (each.numpy() for each in quantised(quantise_torch, templates, mean, torch.int8))
    centred, mean = templates.numpy() - mean.double().numpy(), mean.double().numpy()
    assert (np.abs(codes).max(1) == 127).all() and not codes[:, length:].any()
    assert np.abs(centred / factors[:, :1] - codes[:, :length]).max() < 0.5001
    np.testing.assert_allclose(factors[:, 1], centred @ mean + mean @ mean / 2, atol=1e-6)


@pytest.mark.quick
@pytest.mark.parametrize(("dtype", "limit"), [(torch.int8, 2e-3), (torch.float16, 1e-4)])
@pytest.mark.parametrize("sampled", [1, 50])
def test_codes_and_factors_give_the_products_whatever_the_mean(dtype, limit, sampled):
    templates = near_a_mean(50, 3000)
    codes, factors = quantised(quantise_torch, templates, templates[:sampled].float().mean(0), dtype)
    sums = (codes.double() @ codes.double().T).float()
    scores = torch.ones(50, 50)
    rescale_torch(sums, factors, factors, scores, add=True)
    assert (scores - 1 - templates.double() @ templates.double().T).abs().max() < limit
    assert torch.equal(scores, scores.T)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.int8, torch.float16])
@pytest.mark.parametrize(("count", "length"), [(5, 1), (7, 48), (1, 8200)])
def test_the_kernel_gives_the_cpus_codes_bit_for_bit(dtype, count, length):
    pytest.importorskip("triton")
    from earsweep_kernels.quantise_triton import quantise_triton

    templates, mean = near_a_mean(count, length + 8)[:, :length], near_a_mean(3, length)[2].float()
    codes, factors = quantised(quantise_triton, templates.cuda(), mean.cuda(), dtype)
    expected = quantised(quantise_torch, templates, mean, dtype)
    assert torch.equal(codes.cpu(), expected[0])
    torch.testing.assert_close(factors.cpu(), expected[1])


def test_a_nan_reaches_the_factors(device):
    templates = near_a_mean(2, 24)
    templates[1, 3] = torch.nan
    mean = torch.zeros(24, device=device)
    _, factors = quantised(choose_op("quantise", device), templates.to(device), mean, torch.int8)
    assert factors[:, 1].isnan().tolist() == [False, True]


def test_int8_sums_are_exact_up_to_the_longest_block(device):
    product = choose_op("product", device) if device.type == "cuda" else product_torch
    codes = torch.randint(-127, 128, (8, INT8_BLOCK), generator=torch.Generator().manual_seed(0))
    codes[0], codes[1] = 127, -127
    on_device, sums = codes.to(device, torch.int8), torch.ones(3, 8, dtype=torch.int32, device=device)
    product(on_device[:3], on_device, sums, False)
    assert torch.equal(sums.cpu().long(), codes[:3] @ codes.T)
    longer = torch.cat([on_device, on_device[:, :16]], 1)
    with pytest.raises(ValueError, match="could overflow"):
        product(longer[:3], longer, sums, False)


def test_the_check_of_int8_tiles_finds_a_single_wrong_sum():
    def wrong(a, b, out, add):
        product_torch(a, b, out, add)
        if len(a) == 130:
            out[77, 201] += 1

    check = torch.device("cpu"), [(5, 7), (130, 300)], torch.int8, 64
    assert (tile_error(product_torch, *check), tile_error(wrong, *check)) == (0, 1)
