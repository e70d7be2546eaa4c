import shutil
from functools import partial

import pytest

import earsweep
from earsweep.reporting import plots
from earsweep.reporting.figures import Plot
from earsweep.reporting.page import Page, Section
from earsweep.reporting.privacy import path_hider, without_example, without_shared_folder
from earsweep.reporting.tables import Table


def handed_on(folder):
    files = [folder / "report.html", *folder.glob("tables/*")]
    return "".join(file.read_text() for file in files).replace(r"\allowbreak{}", "")


@pytest.mark.quick
@pytest.mark.parametrize(
    "folder",
    [
        "/home/kim/",
        "/home/Kim Lee/My runs/",
        "/data/Lee, Kim (2)/v1.2/",
        "~/kim/",
        "~kim/",
        "../../home/kim/",
        "kim/runs/",
        "C:\\Users\\Kim Lee\\",
        "C:/Users/kim/",
        "\\\\kims-host\\share\\",
        "s3://kims-bucket/runs/",
        "file:///home/kim/",
    ],
)
def test_a_path_keeps_only_its_last_part(folder):
    for text in (
        "{0}a.pt",
        "Layer sweep of {0}a.pt",
        "{0}a.pt:layer1:channel+{0}b.pt:layer2:patch",
        "{0}a.pt, {0}b.pt, timm/c ran on random weights. See runs/ and fusions/.",
    ):
        assert path_hider([])(text.format(folder)) == text.format("")
    assert path_hider([("data", f"{folder}ears")])(f"On {folder}ears.") == "On ears."


@pytest.mark.quick
def test_what_is_no_path_stays():
    hide = path_hider([("model", "hf:facebook/dinov2-small"), ("cnns", ["timm/resnet18.a1_in1k"])])
    text = "hf:facebook/dinov2-small and timm/resnet18.a1_in1k, left/right, N/A, 1 / 2, 3/4/2020, in runs/."
    assert hide(text) == text
    assert path_hider([("data", "/home/kim/")])("/home/kim/") == "~"


@pytest.mark.quick
def test_a_notice_names_no_sample_and_a_caption_tells_samples_apart():
    for name in ("kim/1.png", "J. Kim/a b.jpeg#L", "17"):
        assert without_example(f"2 are shared, such as {name}. Mend it.") == "2 are shared. Mend it."
    captions = ["0.5\n/home/kim/p1/1.png\n/home/kim/p12/1.png", "Path: /home/kim/p1/2.png"]
    assert without_shared_folder(captions) == ["0.5\np1/1.png\np12/1.png", "Path: p1/2.png"]


@pytest.mark.plots
def test_plots_tables_and_settings_name_no_folder_host_or_person(tmp_path):
    systems = [f"/home/kim/{'long' * 20}/{name}/run" for name in "ab"]
    plot = Plot("lines", [partial(plots.lines, dict.fromkeys(systems, ([1], [1])), "x", "y")])
    table = Table("systems", [{"system": name} for name in systems])
    settings = {"systems": [f"{systems[0]}:layer1", systems[1]], "scheduler": "kims-host:8786", "out": "kim"}
    settings |= {"where": [["subject", "kim"], ["side", "L"]], "subject_pattern": "/(p.)/"}
    Page("Title", "Lead", [], [Section("All", [plot, table])], {"Settings": settings}).write(tmp_path)
    text = handed_on(tmp_path)
    assert "kim" not in text and "side=L" in text and "/(p.)/" in text and ">run (2)</text>" in text
    assert (tmp_path / "tables/systems.csv").read_text().split() == ["system", "run", "(1)", "run", "(2)"]


def test_pictures_lie_beside_the_report_and_never_outlive_it(ears, tmp_path):
    job = {"model": "hog", "size": 32, "orient": "none", "out": (out := tmp_path / "run")}
    data = shutil.copytree(ears, tmp_path / "kim/ears")
    earsweep.sweep(data, **job)
    text, pictures = handed_on(out), out / "pictures.html"
    assert 'href="pictures.html"' in text and not any(part in text for part in ("<img", ".jpg", "kim"))
    assert pictures.read_text().count("<img") == 32
    (out / "tables/skipped.csv").write_text("path,reason\nkim/1.jpg,empty file\n")
    earsweep.report(out, no_pictures=True)
    assert not pictures.exists() and not any(part in handed_on(out) for part in ("pictures.html", "kim"))
    earsweep.report(out)
    assert pictures.exists()
    earsweep.sweep(data, no_pictures=True, overwrite=True, **job)
    assert not pictures.exists()


def test_no_report_names_the_folder_of_a_checkpoint(ears, tmp_path):
    home = tmp_path / "Kim Lee"
    small = {"size": 32, "orient": "none"}
    earsweep.train(ears, arch="test_resnet", random_weights=True, epochs=1, out=home / "net", **small)
    assert "model.pt is epoch 1 of 1" in handed_on(home / "net").partition("<h2>")[0]
    runs = [home / name / "run" for name in "ab"]
    for run, model in zip(runs, (home / "net/model.pt", "hog"), strict=True):
        layers = None if model == "hog" else "embedding"
        earsweep.sweep(ears, model=str(model), layers=layers, include_training=True, out=run, **small)
    earsweep.fuse(runs, out=home / "fused")
    earsweep.compare([*runs, home / "fused"], out=home / "compared")
    for folder in (home / "net", runs[0], home / "fused", home / "compared"):
        text = handed_on(folder)
        assert "model.pt" in text and not any(part in text for part in ("Kim", "Lee", "pytest"))
        assert folder.name == "net" or "They are included, so the figures are too good." in text
