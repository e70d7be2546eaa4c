import csv
import html
import json
import os
import re
import shutil
import subprocess
from urllib.parse import unquote

import pytest

import earsweep
from earsweep import EarsweepError
from earsweep.reporting.plots import stage_names
from earsweep.store.run import RunFolder
from tests.support import ROOT, plain_metrics, python, read_csv

NASTY = "=1+1 <script>alert(1)</script> $x_1$ 50% & \\input{a}"
PROBE = """<script>onload = () => document.body.innerHTML = "<pre>" + JSON.stringify({
  plots: [...document.querySelectorAll("figure > svg")].map(svg => svg.getBoundingClientRect().height > 100),
  pictures: [...document.images].map(image => image.naturalWidth),
  scripts: document.scripts.length,
  fetched: performance.getEntriesByType("resource").length,
  overflows: document.documentElement.scrollWidth > innerWidth,
  tips: [...document.querySelectorAll("#eer-against-depth .point")].map(point => {
    point.scrollIntoView({block: "center"});
    const box = point.getBoundingClientRect();
    const hit = document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
    return [point.querySelector("title").textContent, !!hit.closest(".point")];
  }),
  sorted: [1, 2].map(() => {
    [...document.querySelectorAll("#rows th")].find(th => th.textContent.trim() === "Values").click();
    return [...document.querySelectorAll("#rows td:nth-child(9)")].map(td => td.textContent.trim());
  }),
  cells: [...document.querySelectorAll("#by-group td:first-child")].map(td => escape(td.innerText.trim())),
})</script>"""


@pytest.fixture
def manifest(ears, tmp_path):
    with (tmp_path / "set.csv").open("w", newline="") as file:
        rows = [
            (f, NASTY + f.parent.name, NASTY if f.parent.name < "007" else "b")
            for f in sorted(ears.glob("*/*"))
        ]
        csv.writer(file).writerows([("path", "subject", "group"), *rows])
    return tmp_path / "set.csv"


@pytest.mark.plots
def test_the_report_works_in_a_browser(manifest, job, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    out = earsweep.sweep(manifest, by="Group", **job).out
    pictures = "".join(re.findall("<img [^>]*>", (out / "pictures.html").read_text()))
    (page := tmp_path / "alone.html").write_text((out / "report.html").read_text() + pictures + PROBE)
    flags = (
        "headless disable-gpu disable-quic no-first-run disable-background-networking "
        "disable-component-update disable-sync dump-dom"
    )
    flags += " no-sandbox" * (os.geteuid() == 0)
    command = [
        browser,
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={tmp_path / 'profile'}",
        page.as_uri(),
    ]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    found = json.loads(html.unescape(re.search("<pre>(.*)</pre>", shown)[1]))
    assert found["plots"] == [True] * 4 and found["pictures"] == [120] * 32
    assert (found["scripts"], found["fetched"], found["overflows"]) == (2, 0, False)  # ours, and the probe
    rows = [row for row, _ in RunFolder(out).all_rows()]
    tips = [[f"{row.layer}, {row.norm}: EER {row.eer:.2%}", True] for row in rows if not row.flat]
    assert sorted(found["tips"]) == sorted(tips)
    rising = [f"{count:,}" for count in sorted(row.values for row in rows)]
    assert found["sorted"] == [rising, rising[::-1]]
    assert list(map(unquote, found["cells"])) == [NASTY, "b", "(across values)"]
    assert (out / "figures/roc-det.pdf").read_bytes()[:4] == b"%PDF" and (out / "figures/scores.png").exists()


def test_tables_keep_text_as_text_and_pictures_can_be_left_out(manifest, job):
    out = earsweep.sweep(manifest, no_pictures=True, **job).out
    assert "pictures.html" not in earsweep.report(out, by="group").read_text()
    first, run = read_csv(out / "tables/by-group.csv")[0], RunFolder(out)
    latex = (out / "tables/by-group.tex").read_text().replace(r"\allowbreak{}", "")
    assert first["value"] == "'" + NASTY
    assert r"\$x\_1\$ 50\% \& \textbackslash{}input\{a\}" in latex

    trials, best = run.trials(), run.record()["leaders"][0]
    scores = next(
        kept for row, kept in run.all_rows() if (row.layer, row.norm) == (best["layer"], best["norm"])
    ).trial_scores
    inside = (trials.pairs < 30).all(1)
    assert float(first["eer"]) == pytest.approx(plain_metrics(trials.genuine[inside], scores[inside])[0])
    assert best["eer_low"] < best["eer"] < best["eer_high"] and 0 < run.record()["paired_test"]["p"] <= 1
    with pytest.raises(EarsweepError, match="no such column"):
        earsweep.report(out, by="age")


@pytest.mark.plots
def test_the_papers_config_gives_its_tables_and_figures(ears, tmp_path):
    small = {
        "cnns": "test_resnet",
        "vits": "test_vit",
        "size": 32,
        "random_weights": True,
        "norms": "channel",
    }
    earsweep.run(
        ROOT / "configs/paper.yaml",
        data=ears,
        out=tmp_path,
        max_learnables="100k",
        handcrafted="lbp,hog",
        **small,
    )
    systems = [line["system"] for line in read_csv(tmp_path / "tables/table-2.csv")]
    assert systems == ["lbp", "hog", "handcrafted, fused", "test_resnet", "test_vit"]
    (best,), (small,) = (read_csv(tmp_path / f"tables/{name}.csv") for name in ("table-3", "table-3-small"))
    assert int(small["learnables"]) <= 100_000 and float(best["fused_eer"]) <= float(small["fused_eer"])
    assert best["with_handcrafted_eer_nested"]
    nested = f"has an EER of {float(best['fused_eer_nested']):.2%}"
    for folder in (tmp_path, tmp_path / "fusions/test_resnet+test_vit"):
        opening = (folder / "report.html").read_text().partition('class="notice"')[0]
        assert nested in opening and f"{best['cnn_layer']} of test_resnet" in opening
    assert sorted(file.stem for file in tmp_path.glob("figures/*.pdf")) == [
        f"figure-{n}" for n in (3, 4, 5, 6)
    ]

    if not shutil.which("pdflatex"):
        pytest.skip("the rest needs pdflatex with IEEEtran")
    runs = sorted(tmp_path.glob("runs/*"))
    compared = earsweep.compare(runs[1:], f"{NASTY[5:] * 2}={runs[0]}", out=tmp_path / "compared").out
    reports = tmp_path, compared, runs[-1], *tmp_path.glob("fusions/*+handcrafted")
    done = python(ROOT / "bench/reports/paper.py", tmp_path / "paper", *reports)
    found = json.loads(done.stdout)
    assert found["faults"] == [] and min(found["figures"], found["tables"]) > 12


@pytest.mark.quick
def test_stages_are_named_by_their_modules():
    resnet = "conv1 act1 layer1.0.conv1 layer1.1 layer2.0.downsample.0 global_pool fc"
    assert stage_names(resnet.split()) == ["stem"] * 2 + ["layer1"] * 2 + ["layer2"] + ["head"] * 2
    vit = "embeddings encoder.layer.0.norm1 add encoder.layer.0 encoder.layer.10.mlp.fc1"
    assert stage_names(vit.split()) == ["stem", *["layer.0"] * 3, "layer.10"]


@pytest.mark.plots
def test_evaluate_writes_a_report_even_of_equal_scores(tmp_path):
    (tmp_path / "s.csv").write_text("score,genuine\n1,1\n1,0\n")
    assert earsweep.evaluate(tmp_path / "s.csv", out=tmp_path / "out").eer == 0.5
    assert "50.00%" in (tmp_path / "out/report.html").read_text()
