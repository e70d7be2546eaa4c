import json
import re
import runpy
import shlex
import subprocess
import sys

import pytest

from earsweep.settings import COMMANDS
from earsweep.settings.sweeping import BenchSettings
from tests.support import ROOT, SMALL_BENCH, call, environment, python

BENCH = ROOT / "bench"
FILES = sorted(file.relative_to(BENCH).as_posix() for file in BENCH.rglob("*.py"))
PROGRAMS = [name for name in FILES if "/_" not in name or "__main__" in (BENCH / name).read_text()]


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_script_imports_and_prints_its_help(name, monkeypatch, capsys):
    for library in ("faiss", "moto", "onnxruntime", "skimage"):
        if re.search(rf"(?m)^(from|import) {library}", (BENCH / name).read_text()):
            pytest.importorskip(library)
    monkeypatch.syspath_prepend((BENCH / name).parent)
    monkeypatch.setattr("sys.argv", [name, "--help"])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(BENCH / name), run_name="__main__")
    assert stop.value.code == 0 and capsys.readouterr().out.startswith("usage:")


@pytest.mark.quick
def test_the_index_lists_every_script_in_its_folder():
    listed = []
    for folder, table in re.findall(r"(?s)\| `(\w+/)` (.*?)(?:\n\n|$)", (BENCH / "README.md").read_text()):
        listed += [folder + name for name in re.findall(r"`(\w+\.py)`", table)]
    assert sorted(listed) == [name for name in FILES if "/_" not in name]


@pytest.mark.quick
@pytest.mark.parametrize("page", ["accuracy.md", "performance.md"])
def test_the_scripts_that_a_results_page_names_exist(page):
    named = set(re.findall(r"`(?:bench/)?([\w/]+\.py)\b", (ROOT / "docs" / page).read_text()))
    assert named and named <= {*FILES, *(name.partition("/")[2] for name in FILES)}


def test_the_guide_runs_and_explains_what_its_commands_print(ears, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ears").symlink_to(ears)
    for name, value in SMALL_BENCH.items():
        monkeypatch.setitem(BenchSettings.__init__.__kwdefaults__, name, value)
    guide = (ROOT / "docs/guides/benchmark.md").read_text()
    steps = re.findall(r"(?s)```sh\nearsweep (.*?)\n```(.*?)(?=\n## |\n\[|$)", guide)
    assert len(steps) == guide.count("```sh") == 3
    for command, explanation in steps:
        printed = call(*shlex.split(command)).stdout + (tmp_path / "speed/bench.csv").read_text()
        terms = set(re.findall(r"(?<!\[)`(\w[\w ]*)`", explanation))
        terms -= {*COMMANDS, "DataLoader", "out of memory", "unavailable", "not finite"}
        assert terms and not [term for term in terms if term not in printed], printed
    assert sorted(file.name for file in tmp_path.iterdir()) == ["ears", "speed"]


def test_the_plain_script_and_the_sweep_agree(ears):
    done = python(BENCH / "speed/sweep.py", ears, "--random-weights", "--repeats", 1)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["largest_difference"] < 0.001


def test_a_command_runs_on_the_simulated_gpu_and_prints_its_counts(own_ears, tmp_path):
    job = ("sweep", own_ears, "--model", "hog", "--size", 32, "--device", "cuda", "--json")
    done = python(BENCH / "gpu/simulated_gpu.py", *job, "--out", tmp_path / "run")
    assert done.returncode == 0 and json.loads(done.stdout)["images"] == 12, done.stderr
    assert re.search(r"[1-9]\d*  host waits\n", done.stderr) and "Triton launches" in done.stderr


def test_gpu_check_runs_whole_on_the_simulated_gpu(tmp_path):
    for library in ("triton", "cupy"):
        pytest.importorskip(library)
    done = python(BENCH / "gpu/simulated_gpu.py", BENCH / "gpu_check", tmp_path, "--small")
    states = re.findall(r"(?m)^(\w+) +(ok|SLOW|FAILED) ", done.stdout)
    steps = ["doctor", "sweep", "embed", "goal", "scoring", "fan", "handcrafted", "plain", "tests"]
    assert states == [(step, "ok") for step in steps] and done.returncode == 0, done.stdout + done.stderr
    assert "pack triton, product cupy, sort cupy" in done.stdout and len(done.stdout.splitlines()) < 20
    assert "dali: 10 rows within" in done.stdout
    assert done.stdout.endswith((tmp_path / "summary.txt").read_text())


def test_gpu_check_without_a_gpu_says_so_at_once(tmp_path):
    variables = environment(PYTHON=sys.executable, CUDA_VISIBLE_DEVICES="")
    done = subprocess.run([BENCH / "gpu_check", tmp_path], env=variables, capture_output=True, text=True)
    assert done.returncode == 2 and "torch sees no GPU" in done.stdout and "sweep ..." not in done.stderr


@pytest.mark.parametrize(
    ("row", "beyond"), [("0.1009,0.504,False", 0), ("0.102,0.5,False", 1), ("0.1,0.51,True", 1)]
)
def test_agreement_holds_each_row_that_is_not_flat_to_the_limits(tmp_path, row, beyond):
    for name, lines in (("a", ("0.1,0.5,False", "0.1,0.5,True")), ("b", (row, "0.4,0.1,True"))):
        (tmp_path / name).mkdir()
        text = "".join(f"{number},channel,0.9,{line}\n" for number, line in enumerate(lines))
        (tmp_path / name / "results.csv").write_text("layer,norm,auc,eer,rank1,flat\n" + text)
    done = python(BENCH / "gpu/agreement.py", tmp_path / "a", tmp_path / "b")
    assert done.returncode == beyond and json.loads(done.stdout)["beyond"] == ["0:channel"] * beyond
