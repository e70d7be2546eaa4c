import pytest
import torch

from earsweep.core.ops import OPS, choose_op, load_kernel
from earsweep.scoring.backend import choose_backend

pytestmark = pytest.mark.quick

FAULTY = {
    "pack": lambda slices, out, _: out.copy_(torch.nn.functional.normalize(slices, dim=2).flatten(1)),
    "product": lambda a, b, out, add: out.copy_(a.bfloat16() @ b.bfloat16().T),
    "quantise": lambda rows, mean, *out: load_kernel(OPS["quantise"].twin)(rows, mean + 1e-5, *out),
    "rescale": lambda *given: load_kernel(OPS["rescale"].twin)(*given[:4], False),
    "sort": lambda scores: scores.clone().sort(),
    "tally": lambda scores, *rest: load_kernel(OPS["tally"].twin)(scores.nextafter(scores + 1), *rest),
    "fan": lambda images, fans: load_kernel(OPS["fan"].twin)(images, fans + 1),
    "lbp": lambda pixels, axis: load_kernel(OPS["lbp"].twin)(pixels.flip(1), axis),
    "hog": lambda pixels, axis: load_kernel(OPS["hog"].twin)(pixels.flip(1), axis),
    "chi-square": lambda a, b, out, add: out.copy_(-(a[:, None] - b).square().sum(2)),
}
WITH_GPU_FORM = [name for name, op in OPS.items() if op.gpu]


@pytest.mark.parametrize("name", WITH_GPU_FORM)
def test_the_chosen_form_is_the_devices_own_and_passes_its_check(device, name):
    op, chosen = OPS[name], choose_op(name, device)
    assert chosen is load_kernel((op.gpu if device.type == "cuda" else op.cpu) or op.twin)
    assert load_kernel(op.check)(chosen, device) <= op.limit


@pytest.mark.parametrize("name", WITH_GPU_FORM)
def test_a_gpu_form_that_fails_its_check_is_replaced_by_its_twin(rechecked, monkeypatch, caplog, name):
    op, device = OPS[name], torch.device("cuda:0")
    monkeypatch.setattr(f"earsweep_kernels.{op.gpu}", FAULTY[name])
    assert choose_op(name, device) is load_kernel(op.twin)
    assert choose_backend(device).names().get(name, "torch") == "torch"
    assert caplog.text.count(" in place of ") == 1
    assert f"in place of {op.gpu.partition('.')[2]}: it is off by" in caplog.text
