from dataclasses import replace

import pytest
import torch

from earsweep.scoring import backend as backends
from earsweep.scoring.backend import CHECKS, Backend, choose_backend


def test_the_chosen_ops_pass_their_checks(device):
    backend = choose_backend(device)
    assert all(check(backend) <= limit for check, limit in CHECKS.values())


@pytest.mark.gpu
def test_a_gpu_gets_triton_and_cupy_and_no_fallback():
    assert choose_backend(torch.device("cuda:0")).names() == {
        "pack": "triton",
        "product": "cupy",
        "sort": "cupy",
    }


@pytest.mark.parametrize(
    ("op", "faulty"),
    [
        ("pack", lambda slices, out, _: out.copy_(torch.nn.functional.normalize(slices, dim=2).flatten(1))),
        ("product", lambda a, b, out, add: out.copy_(a.bfloat16() @ b.bfloat16().T)),
        ("sort", lambda scores: scores.clone().sort()),
    ],
)
def test_a_gpu_op_that_fails_its_check_is_replaced_by_its_twin(gpu, monkeypatch, caplog, op, faulty):
    twins = Backend(torch.device("cuda:0"), torch.float16)
    monkeypatch.setattr(
        backends, "with_gpu_op", lambda b, name: replace(b, **{op: faulty}) if name == op else b
    )
    assert choose_backend.__wrapped__(twins.device) == twins
    assert caplog.text.count("Using torch in place of") == 1 and f"of {op}_" in caplog.text
