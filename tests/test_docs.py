import html
import os
import re
import shlex
import shutil
from dataclasses import fields, is_dataclass
from pathlib import Path

import numpy as np
import pytest
import timm
import torch

import earsweep
from earsweep.data.synthetic import write_ears
from earsweep.settings import COMMANDS
from earsweep.settings.base import flag, help_text
from earsweep.settings.shared import BACKBONE
from tests.support import ROOT, SMALL_FIT, call, need_weights, python, read_csv


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def run_commands(page):
    """Run the `earsweep` lines of a page's `sh` examples, and return what they print."""
    lines = [shlex.split(line) for line in "".join(blocks(page, "sh")).splitlines()]
    return "".join(call(*words[1:]).stdout for words in lines if words[:1] == ["earsweep"])


@pytest.fixture(autouse=True)
def _beside_the_ears(ears, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ears").symlink_to(ears)


def test_the_examples_run(tmp_path, capsys):
    for example in blocks("running.md", "python") + blocks("formats.md", "python"):
        exec(example, {})
    assert capsys.readouterr().out.endswith("001/1.jpg (8, 30, 30)\n")

    (tmp_path / "job.yaml").write_text(*blocks("running.md", "yaml"))
    assert earsweep.run("job.yaml", random_weights=True, dry_run=True).rows == 17 * 5


def test_the_readmes_commands_run():
    need_weights("timm/resnet18.a1_in1k")
    assert "EER" in run_commands("../README.md")
    assert len({line["layer"] for line in read_csv("runs/resnet18/results.csv")}) == 68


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
    for model in ("resnet18.a1_in1k", BACKBONE):
        need_weights(f"timm/{model}")
    for file in write_ears(tmp_path / "all", 48, 3).glob("*/*"):
        number = int(file.parent.name)
        folder = "training" if number <= 12 else "site" if number <= 36 else "visitors"
        folder = "members" if 36 < number <= 42 and file.stem != "1" else folder
        os.renames(file, tmp_path / folder / file.parent.name / file.name)
    run_commands("guides/templates.md")
    exporting, program = blocks("guides/templates.md", "python")
    exec(exporting, {})
    done = python("-c", f"import sys; sys.modules.update(earsweep=None, torch=None)\n{program}")
    ours = {line["probe"]: line["decision"] for line in read_csv("matches.csv")}
    assert dict(line.split() for line in done.stdout.splitlines()) == ours, done.stderr
    assert len(ours) == 24 and "unknown" in ours.values() and len(set(ours.values())) > 2
    assert (tmp_path / "report/report.html").exists()


def test_the_guide_to_photographs_ends_with_templates(photos, checking_crops):
    for model in ("resnet18.a1_in1k", BACKBONE):
        need_weights(f"timm/{model}")
    shutil.copytree(photos, "photos")
    run_commands("guides/photographs.md")
    ears, eyes = np.load("ears.npz"), np.load("eyes.npz")
    assert {"a", "b"} <= set(ears["subjects"]) and len(ears["templates"]) == len(
        read_csv("located/manifest.csv")
    )
    assert {"a-L", "a-R", "c-L", "c-R"} <= set(eyes["subjects"])
    assert (
        "earsweep locate" in call("embed", "photos", "--encoder", "encoder", "--out", "no.npz", code=2).output
    )


def test_the_guide_to_sweeps_runs():
    need_weights("timm/resnet18.a1_in1k")
    run_commands("guides/sweep.md")
    assert "nested EER" in Path("runs/resnet18/report.html").read_text()
    assert all("hog" in line["layers"] for line in read_csv("runs/fused/fusion.csv"))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The built manual. `make docs` checks its links."""
    pytest.importorskip("mkdocs")
    folder = tmp_path_factory.mktemp("site")
    done = python("-m", "mkdocs", "build", "--no-strict", "--site-dir", folder, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return folder


def sections(page):
    """The HTML under each heading of the third level, by its anchor."""
    return dict(re.findall(r'(?s)<h3 id="([^"]+)"(.*?)(?=<h[23] |\Z)', page.read_text(encoding="utf-8")))


def first_column(section):
    return re.findall(r"<tr>\s*<td><code>([^ <]+)", section)


def test_the_command_reference_has_every_command_and_flag(site):
    found = sections(site / "commands.html")
    assert found.keys() == {*COMMANDS, "run"}
    for command, settings in COMMANDS.items():
        assert sorted(first_column(found[command])) == sorted([*map(flag, fields(settings)), "--json"])
        text = html.unescape(re.sub("<.*?>", "", found[command]))
        assert all(help_text(entry).replace("`", "") in text for entry in fields(settings)), command


def test_the_api_reference_has_every_name_keyword_and_field(site):
    found = {name.removeprefix("earsweep."): text for name, text in sections(site / "api.html").items()}
    assert found.keys() == set(earsweep.__all__) - {"__version__"}
    for name, section in found.items():
        if is_dataclass(source := COMMANDS.get(name) or getattr(earsweep, name)):
            assert sorted(first_column(section)) == sorted(entry.name for entry in fields(source))
    assert first_column(found["Skipped"]) == ["path", "reason"]
    assert "embed_with_quality" in found["Encoder"]


def test_the_site_loads_nothing_from_other_hosts(site):
    assert (site / "index.html").exists() and (site / "changelog.html").exists()
    for file in (*site.rglob("*.html"), *site.rglob("*.css")):
        loads = r"""(<link [^>]*href=|src=|url\(|@import )["']?(https?:)?//"""
        assert not re.search(loads, file.read_text(encoding="utf-8")), file
