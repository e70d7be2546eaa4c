import re
import shlex

import numpy as np
import pytest
import timm
import torch

import earsweep
from tests.support import ROOT, SMALL_FIT, call, need_weights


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


def test_templates_go_into_faiss_and_onnxruntime(capsys):
    earsweep.fit("ears", out="encoder", **SMALL_FIT)
    for example in blocks("templates.md", "python"):
        exec(example, {})
    printed = capsys.readouterr().out
    assert printed.startswith("['001/1.jpg' '001/") and printed.endswith("1.00\n")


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
