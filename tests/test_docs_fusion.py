"""The examples of docs/fusion.md run, and give what the page says."""

import json
import re
import shlex

import numpy as np
import pytest
import zarr

from tests.support import ROOT, call, read_csv

PAGE = (ROOT / "docs/fusion.md").read_text()
TINY_STUDY = "--cnns test_resnet --vits test_vit --size 32 --norms channel --handcrafted none"


def example(heading, language):
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    (block,) = re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)
    return block


def run_commands(heading, extra=""):
    for line in example(heading, "sh").splitlines():
        weights = "--random-weights" if "resnet18.a1_in1k" in line else ""
        call(*shlex.split(f"{line} {weights} {extra}")[1:])


@pytest.fixture(autouse=True)
def _beside_the_ears(ears, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ears").symlink_to(ears)
    (tmp_path / "configs").symlink_to(ROOT / "configs")


def test_runs_are_fused_reported_again_and_exported(tmp_path):
    run_commands("Fusing runs")
    rows = {(row["layer"], row["norm"]): row for row in read_csv("runs/resnet18/results.csv")}
    assert len(read_csv("runs/fused/fusion.csv")) == len(rows)
    fused = json.loads((tmp_path / "runs/fused/run.json").read_text())
    assert fused["exact"] and 0 <= fused["eer_nested"] < 0.5

    page = tmp_path / "runs/fused/report.html"
    page.unlink()
    run_commands("Reports")
    assert f"{fused['eer_nested']:.2%}" in page.read_text()

    run_commands("Exporting scores")
    evaluated = json.loads(call("evaluate", "scores.csv", "--json").stdout)
    assert evaluated["eer"] == pytest.approx(float(rows["layer3.1.act2", "channel"]["eer"]), abs=1e-6)
    assert evaluated["eer_low"] is not None and (tmp_path / "runs/evaluated/report.html").is_file()
    assert (len(read_csv("scores.csv")), len(read_csv("ranks.csv"))) == (60 * 59 // 2, 60 * 59)
    matrix = zarr.open_group("scores.zarr", mode="r")
    scores = matrix["scores"][:]
    assert matrix["path"].shape == matrix["subject"].shape == (60,)
    assert np.array_equal(scores, scores.T, equal_nan=True)
    assert np.array_equal(np.isnan(scores), np.eye(60))


def test_the_papers_experiment_gives_its_tables(tmp_path):
    run_commands("The paper's experiment", f"{TINY_STUDY} --random-weights")
    systems = [line["system"] for line in read_csv("runs/paper/tables/table-2.csv")]
    assert systems == ["test_resnet", "test_vit"]
    assert len(read_csv("runs/paper/tables/table-3.csv")) == 1
    assert (tmp_path / "runs/paper/fusions/test_resnet+test_vit/report.html").is_file()


def test_scores_in_memory_print_what_the_comment_says(capsys):
    code = example("Other systems' scores", "python")
    exec(code, {})
    assert capsys.readouterr().out == code.rpartition("# ")[2]
