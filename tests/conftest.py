import pytest
import torch

from earsweep.data.synthetic import write_ears
from tests.support import TinyNet


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _few_plots(request, monkeypatch):
    """Drawing takes seconds, and most tests that write a report are about something else."""
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr("earsweep.reporting.plots.render", lambda plot, folder: "")


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def ears(tmp_path_factory):
    """60 images of 12 subjects. Tests that change files take `own_ears`."""
    return write_ears(tmp_path_factory.mktemp("ears"), 12, 5)


@pytest.fixture
def own_ears(tmp_path):
    return write_ears(tmp_path / "ears", 4, 3)


@pytest.fixture
def job(tmp_path):
    """Keywords for a quick sweep or extraction."""
    return {"model": TinyNet(), "size": 24, "device": "cpu", "decoder": "pillow", "out": tmp_path / "out"}
