import os
import re
import shlex

import numpy as np
import pytest
import timm
import torch

import earsweep
from earsweep.data.synthetic import write_ears
from tests.support import ROOT, SMALL_FIT, call, need_weights, python, read_csv


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.fixture(autouse=True)
def _beside_the_ears(ears, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ears").symlink_to(ears)


def test_the_examples_run(tmp_path, capsys):
    for example in blocks("commands.md", "python") + blocks("formats.md", "python"):
        exec(example, {})
    assert capsys.readouterr().out.endswith("001/1.jpg (8, 30, 30)\n")

    (tmp_path / "job.yaml").write_text(*blocks("commands.md", "yaml"))
    assert earsweep.run("job.yaml", random_weights=True, dry_run=True).rows == 17 * 5


def test_the_readmes_own_network_and_own_features(capsys):
    torch.save(timm.create_model("resnet10t", num_classes=3).state_dict(), "mine.pth")
    np.save("features.npy", np.eye(3).repeat(2, 0))
    np.save("subjects.npy", ["a", "a", "b", "b", "c", "c"])
    for example in blocks("../README.md", "python"):
        assert len(example.splitlines()) == 5
        exec(example, {})
    network, features = (line.split() for line in capsys.readouterr().out.splitlines())
    assert float(network[2]) < 0.4 and features[:2] == ["0.0", "1.0"]


def test_an_encoder_runs_in_a_program(capsys):
    earsweep.fit("ears", out="encoder", **SMALL_FIT)
    exec(*blocks("templates.md", "python"), {})
    assert capsys.readouterr().out == "0\n"


def test_the_guide_ends_with_the_same_decisions_without_earsweep(tmp_path):
    for model in ("resnet18", "resnet50"):
        need_weights(f"timm/{model}.a1_in1k")
    for file in write_ears(tmp_path / "all", 48, 3).glob("*/*"):
        number = int(file.parent.name)
        folder = "training" if number <= 12 else "site" if number <= 36 else "visitors"
        folder = "members" if 36 < number <= 42 and file.stem != "1" else folder
        os.renames(file, tmp_path / folder / file.parent.name / file.name)
    for line in "".join(blocks("identification.md", "sh")).splitlines():
        call(*shlex.split(line)[1:])
    exporting, program = blocks("identification.md", "python")
    exec(exporting, {})
    done = python("-c", f"import sys; sys.modules.update(earsweep=None, torch=None)\n{program}")
    ours = {line["probe"]: line["decision"] for line in read_csv("matches.csv")}
    assert dict(line.split() for line in done.stdout.splitlines()) == ours, done.stderr
    assert len(ours) == 24 and "unknown" in ours.values() and len(set(ours.values())) > 2
    assert (tmp_path / "report/report.html").exists()


def test_the_quick_start_runs():
    for model in ("resnet18", "resnet50"):
        need_weights(f"timm/{model}.a1_in1k")
    for line in "".join(blocks("quickstart.md", "sh")).splitlines():
        printed = call(*shlex.split(line)[1:]).stdout
    assert re.search(r"1\.jpg +001 +(1\.000|0\.999)\d +001/1\.jpg", printed)


def test_links_between_pages_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target, anchor in re.findall(r"\]\(([\w/.-]*)#?([\w-]*)\)", page.read_text()):
            text = ((page.parent / target) if target else page).read_text(errors="ignore")  # or a picture
            headings = [
                re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
                for title in re.findall("(?m)^#+ (.*)", text)
            ]
            assert not anchor or anchor in headings, (page.name, target, anchor)
