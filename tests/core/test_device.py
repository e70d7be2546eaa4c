import pytest
import torch

from earsweep.core.device import (
    choose_device,
    count_gpus,
    explained_oom,
    release_cached_memory,
    to_device,
    use_device,
)
from earsweep.core.errors import EarsweepError

pytestmark = pytest.mark.quick

CUDA_13 = ["sm_75", "sm_80", "sm_90a", "sm_120", "compute_120"]


def test_a_job_is_independent_of_its_caller(device):
    values = torch.ones(2, 2, device=device)
    with torch.autocast(device.type, torch.bfloat16), torch.inference_mode():
        with use_device(str(device)):
            inside = values @ values
        assert (values @ values).dtype == torch.bfloat16
    assert inside.dtype == torch.float32 and not inside.is_inference()


def test_only_a_lack_of_memory_is_explained():
    with pytest.raises(EarsweepError, match="--batch"), explained_oom(torch.device("cpu")):
        raise MemoryError
    with pytest.raises(KeyError), explained_oom(torch.device("cpu")):
        raise KeyError


@pytest.mark.parametrize(
    ("card", "built", "said"),
    [
        ((7, 0), CUDA_13, r"sm_70.*CUDA 12\.6.*gpu-cu12"),
        ((12, 0), ["sm_70", "sm_90"], "sm_120.*newer CUDA"),
        ((8, 9), CUDA_13, None),
        ((9, 0), CUDA_13, None),
        ((13, 0), CUDA_13, None),
        ((9, 4), ["gfx942"], None),
    ],
)
def test_a_card_that_torch_has_no_code_for_is_not_used(card, built, said, gpu, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_arch_list", lambda: built)
        patch.setattr(torch.cuda, "get_device_capability", lambda _: card)
        assert (choose_device("auto").type, count_gpus("auto")) == (("cpu", 0) if said else ("cuda", 1))
        if said:
            assert "Install" in caplog.text
            with pytest.raises(EarsweepError, match=said):
                choose_device("cuda")


def test_the_simulated_gpu_counts_pinned_memory_and_emptied_pools(gpu):
    for _ in range(3):
        to_device(torch.zeros(1025, dtype=torch.uint8), torch.device("cuda"))
    release_cached_memory()
    assert (gpu.counts["pinned bytes"], gpu.counts["pools emptied"]) == (2048, 1)
