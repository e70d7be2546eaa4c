import numpy as np
import pytest
import torch
from matplotlib import cbook
from PIL import Image

from earsweep.alignment import orient
from earsweep.core import tuning
from earsweep.core.ops import choose_op
from earsweep.data.synthetic import write_ears
from earsweep.locating import backbone, crop_check
from tests.simulated_gpu import GPU, simulated_gpu
from tests.support import TinyNet, need_weights, oval, save

REAL_GPU = torch.cuda.is_available() and not GPU.active
DEFAULT_METHOD = orient.default_method
CONTENTS = crop_check._contents


@pytest.fixture
def gpu():
    """The simulated GPU, for a test that reads its counts or plants a fault."""
    if REAL_GPU:
        pytest.skip("the simulated GPU cannot share a process with a real one: set CUDA_VISIBLE_DEVICES=")
    with simulated_gpu() as simulated:
        yield simulated


@pytest.fixture
def rechecked(gpu):
    """The ops check themselves anew, and a planted one is not remembered."""
    choose_op.cache_clear()
    yield
    choose_op.cache_clear()


@pytest.fixture(autouse=True)
def _a_gpu(request):
    """A test that is marked `gpu` runs on a real one if there is one, and otherwise on the simulated one."""
    if request.node.get_closest_marker("real_gpu") and not REAL_GPU:
        pytest.skip("needs a real GPU")
    if request.node.get_closest_marker("gpu") and not REAL_GPU:
        request.getfixturevalue("gpu")


@pytest.fixture(autouse=True)
def _few_plots(request, monkeypatch):
    """Drawing takes seconds, and most tests that write a report are about something else."""
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr("earsweep.reporting.figures.render", lambda plot, folder: "")


@pytest.fixture(scope="session", autouse=True)
def _no_orienting_network():
    """It takes seconds and a download, and most tests are about something else. See `orienting`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            orient, "default_method", lambda samples: DEFAULT_METHOD(samples).replace("auto", "none")
        )
        yield


@pytest.fixture
def orienting(monkeypatch):
    need_weights(f"timm/{orient.MODEL}")
    monkeypatch.setattr(orient, "default_method", DEFAULT_METHOD)


@pytest.fixture(scope="session", autouse=True)
def _no_crop_check():
    """It needs a download, and most tests are about something else. See `checking_crops`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(crop_check, "_contents", lambda samples, bit_depth: None)
        yield


@pytest.fixture
def checking_crops(monkeypatch):
    need_weights(backbone.REPO)
    monkeypatch.setattr(crop_check, "_contents", CONTENTS)


@pytest.fixture
def tune(monkeypatch):
    """Sets values of `core.tuning` for one test, on every device."""

    def set_values(**values):
        for name, value in values.items():
            per_device = isinstance(getattr(tuning, name), tuning.PerDevice)
            monkeypatch.setattr(tuning, name, tuning.PerDevice(value, value) if per_device else value)

    return set_values


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session")
def ears(tmp_path_factory):
    """60 images of 12 subjects. Tests that change files take `own_ears`."""
    return write_ears(tmp_path_factory.mktemp("ears"), 12, 5)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Three views each of three people, from the sample photographs of matplotlib and scikit-image."""
    need_weights(backbone.REPO)
    data, folder = pytest.importorskip("skimage.data"), tmp_path_factory.mktemp("photos")
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        portrait = np.asarray(Image.open(file))
    for name, pixels in {
        "a": portrait,
        "b": data.camera()[:320, 60:380],
        "c": data.astronaut()[:280, 80:360],
    }.items():
        for number, view in enumerate((pixels, pixels[20:, 10:], pixels[:, ::-1])):
            save(folder / name / f"{number}.png", view)
    return folder


@pytest.fixture
def own_ears(tmp_path):
    return write_ears(tmp_path / "ears", 4, 3)


@pytest.fixture
def masks(ears, tmp_path):
    for number, file in enumerate(sorted(ears.glob("*/*"))):
        save(tmp_path / "masks" / file.relative_to(ears).with_suffix(".png"), oval(turn=number / 100))
    return tmp_path / "masks"


@pytest.fixture
def job(tmp_path):
    """Keywords for a quick sweep or extraction."""
    return {"model": TinyNet(), "size": 24, "device": "cpu", "decoder": "pillow", "out": tmp_path / "out"}
