"""No command removes or replaces what it reads, and `--overwrite` keeps links and modes."""

from pathlib import Path

import numpy as np
import pytest

import earsweep
from earsweep import EarsweepError
from earsweep.pipeline.guard import guarded
from earsweep.settings import COMMANDS
from earsweep.store.features import FeatureStore
from earsweep.store.pictures import PictureFolder
from earsweep.store.run import RunFolder
from earsweep.store.training import TrainingFolder
from tests.gallery.sites import people, save

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def touch(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("old")


@pytest.mark.parametrize("file", ["run/model.pt", "run/tables/t.csv", "link.pt"])
@pytest.mark.parametrize(
    ("command", "name", "form"),
    [
        *(("train", name, "{}") for name in ("data", "arch", "weights", "teacher", "segmenter", "landmarks")),
        *(("sweep", name, "{}") for name in ("model", "labels", "subjects", "protocol")),
        ("fit", "model", "{}"),
        ("audit", "against", "{}"),
        ("compare", "systems", "ours={}"),
    ],
)
def test_overwrite_is_refused_for_a_folder_that_holds_an_input(file, command, name, form):
    with TrainingFolder(Path("run")).claim({}, False):
        touch("run/model.pt", "run/tables/t.csv")
    Path("link.pt").symlink_to("run/model.pt")
    given = {"systems": ["other", form.format(file)]} if command == "compare" else {"data": "d", name: file}
    settings = COMMANDS[command].parse(given | {"out": "run"})
    refused = pytest.raises(EarsweepError, match=f"{file}: is an input")
    with refused, guarded(settings), TrainingFolder(Path("run")).claim({}, True):
        pass
    assert Path(file).read_text() == "old" and TrainingFolder(Path("run")).record()


def test_pictures_are_not_removed_if_they_are_the_data_or_the_masks():
    def claim(**given):
        settings = COMMANDS["warp"].parse({"data": ".", "out": "fan"} | given)
        with guarded(settings), PictureFolder(Path("fan")).claim_pictures({}, ["a/0.png"], True):
            touch("fan/a/0.png")

    claim()
    claim(align="fan")  # the folder lies in DATA, and is named after a setting
    for given in ({"data": "fan"}, {"data": "fan/a"}, {"masks": "fan"}):
        with pytest.raises(EarsweepError, match="is an input"):
            claim(**given)


def test_a_single_output_never_replaces_an_input():
    np.save("t.npy", np.eye(3))
    earsweep.sweep(save("t.zarr", people(0, 4, 2)), out="run")
    Path("c.csv").write_text("command: scores\nrun: run\nout: c.csv\noverwrite: true\n")
    Path("m.csv").symlink_to("t.npy")
    for command in (
        lambda: earsweep.match("t.npy", "t.npy", out="m.csv", overwrite=True),
        lambda: earsweep.scores("run", out="run/results.csv", overwrite=True),
        lambda: earsweep.scores("run", out="t.zarr", overwrite=True),
        lambda: earsweep.run("c.csv"),
    ):
        with pytest.raises(EarsweepError, match="is an input"):
            command()
    for _ in range(2):
        earsweep.scores("run", out="run/scores.csv", overwrite=True)
    assert earsweep.report("run").exists()


def test_overwrite_keeps_the_links_and_modes_in_a_folder():
    Path("run").symlink_to("disk/run")
    earsweep.sweep(save("t.npz", people(0, 4, 2)), out="run")
    Path("run/results.csv").rename("shared.csv")
    Path("run/results.csv").symlink_to(Path("shared.csv").absolute())
    modes = {"shared.csv": 0o640, "run/trials.npz": 0o600, "run/rows": 0o700, "run/rows/00000.npz": 0o604}
    for name, mode in modes.items():
        Path(name).chmod(mode)
    before = Path("shared.csv").read_text()
    earsweep.sweep(save("t.npz", people(1, 5, 2)), out="run", overwrite=True)
    assert Path("run").is_symlink() and Path("run/results.csv").is_symlink()
    assert Path("shared.csv").read_text() != before
    assert {name: Path(name).stat().st_mode & 0o777 for name in modes} == modes


@pytest.mark.parametrize(
    ("kind", "name", "stale"),
    [(RunFolder, "rows", ["00003.npz"]), (FeatureStore, "layers", ["zarr.json", "stem/c.0"])],
)
def test_a_linked_subfolder_loses_the_stale_work_and_none_of_the_users_files(kind, name, stale):
    with kind(Path("out")).claim({}, False):
        touch("disk/notes.txt", "photo.png", *(f"disk/{each}" for each in stale))
        Path("out", name).symlink_to("../disk")
        Path("out/figures").mkdir()
        Path("out/figures/mine.png").symlink_to("../../photo.png")
    with kind(Path("out")).claim({}, True):
        assert [each.name for each in Path("out", name).iterdir()] == ["notes.txt"]
    assert Path("photo.png").exists()


def test_no_image_that_a_folder_or_a_manifest_lists_is_replaced(own_ears):
    image = next(own_ears.glob("*/*.jpg"))
    with pytest.raises(EarsweepError, match="is an input"):
        earsweep.inspect(own_ears, sheet=image, overwrite=True)
    earsweep.warp(own_ears, align="resize", orient="none", out="small")
    Path("m.csv").write_text(f"path,subject\n{next(Path('small').glob('*/*.png'))},a\n")
    with pytest.raises(EarsweepError, match="is an input"):
        earsweep.warp("m.csv", align="resize", orient="none", out="small", overwrite=True)
