"""Other systems' features, in files and in memory."""

import json
import re
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet
from scipy.io import savemat

import earsweep
from earsweep import EarsweepError
from earsweep.pipeline.templates import load_templates
from earsweep.store.run import RunFolder
from earsweep.store.templates import TemplateFile, write_templates
from tests.support import ROOT, call, plain_metrics, plain_scores

pytestmark = pytest.mark.quick

RANDOM = np.random.default_rng(0)
IDS = np.repeat(np.arange(10), 4)
CENTRES = RANDOM.normal(size=(10, 32))[IDS]
CLEAR = CENTRES + RANDOM.normal(0, 0.2, (40, 32))  # an EER of 0
NOISY = torch.tensor(CENTRES + RANDOM.normal(0, 1.5, (40, 32))).bfloat16().double().numpy()  # exact in bf16
NAMES = [f"s{number}" for number in IDS]
PATHS = [f"{name}/{row}.jpg" for row, name in enumerate(NAMES)]


def expected(rows=slice(None)):
    """The EER and the number of genuine pairs of these rows of `NOISY`."""
    ids = IDS[rows]
    upper = np.triu_indices(len(ids), 1)
    genuine = (ids[:, None] == ids)[upper]
    eer, _ = plain_metrics(genuine, plain_scores(NOISY[rows], "whole")[upper])
    assert 0.05 < eer < 0.4
    return pytest.approx((eer, genuine.sum()), abs=1e-6)


def sweep(data=None, **settings):
    (row,) = earsweep.sweep(data, **{"out": "run", "device": "cpu"} | settings).rows
    return row.eer, row.genuine


def write(name, *lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines))
    return name


@pytest.fixture(autouse=True)
def _features(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", NOISY)


@pytest.mark.parametrize(
    "lines",
    [
        ["path,subject", *(f"{row}.jpg,{name}" for row, name in enumerate(NAMES))],
        ["subject", *NAMES],
        ["path", *PATHS],
        PATHS,
    ],
)
def test_an_array_file_takes_each_form_of_labels_and_no_other_count(lines):
    (row,) = json.loads(
        call("sweep", "x.npy", "--labels", write("l.csv", *lines), "--out", "r", "--json").stdout
    )["rows"]
    assert (row["eer"], row["genuine"]) == expected()
    found = earsweep.evaluate("x.npy", labels="l.csv")
    assert (found.eer, found.genuine) == expected()
    with pytest.raises(EarsweepError, match=r"gives 39 labels, and x\.npy has 40"):
        sweep("x.npy", labels=write("l.csv", *lines[:-1]))


@pytest.mark.parametrize("by_path", [False, True])
def test_the_labels_columns_filter_group_and_name_persons(tmp_path, by_path):
    lines = [f"{name},{'LR'[number % 2]},p{number // 4}" for name, number in zip(NAMES, IDS, strict=True)]
    lines = ["subject,side,person", *lines]
    if by_path:
        np.savez("x.npz", templates=NOISY, paths=[path.replace("/", "\\") for path in PATHS])
        header, *rest = map(",".join, zip(["path", *PATHS], lines, strict=True))
        lines = [header, "other.jpg,s0,L,p0", *rest[::-1]]
    data = "x.npz" if by_path else "x.npy"
    assert sweep(data, labels=write("l.csv", *lines), where="side=L", by="person") == expected(IDS % 2 == 0)
    assert set(RunFolder(tmp_path / "run").trials().columns["person"]) == {"p0", "p1", "p2"}
    assert "The best row by person" in (tmp_path / "run/report.html").read_text()
    if by_path:
        with pytest.raises(EarsweepError, match=r"has no line for s0/0\.jpg"):
            sweep(data, labels=write("l.csv", *lines[:-1]))


def test_subjects_under_another_heading_are_not_passed_over_in_silence():
    for separator in ", ":
        with pytest.raises(EarsweepError, match="more than a path"):
            sweep("x.npy", labels=write("l.csv", *(f"{path}{separator}7" for path in PATHS)))
    with pytest.raises(EarsweepError, match="its `label` groups the rows otherwise"):
        sweep("x.npy", labels=write("l.csv", "path,label", *(f"{path},7" for path in PATHS)))
    agreeing = (f"{path},{number},{row}" for row, (path, number) in enumerate(zip(PATHS, IDS, strict=True)))
    assert sweep("x.npy", labels=write("l.csv", "path,label,id", *agreeing)) == expected()


def test_a_labelled_pair_list_stands_in_for_subjects():
    pairs = [f"{a},{b},{int(IDS[a] == IDS[b])}" for a in range(40) for b in range(a)]
    assert sweep("x.npy", protocol=write("pairs.csv", "path_a,path_b,genuine", *pairs)) == expected()


def test_arrays_tensors_and_lists_are_the_same_input_and_resume(tmp_path):
    tensor = torch.tensor(NOISY, requires_grad=True) * 1
    assert sweep(NOISY, subjects=NAMES) == expected()
    for templates, subjects in [
        (tensor, torch.tensor(IDS)),
        (tensor.bfloat16(), list(torch.tensor(IDS))),
        (list(tensor.float()), IDS[:, None].astype(float)),
        (NOISY.tolist(), tuple(NAMES)),
    ]:
        assert earsweep.sweep(templates=templates, subjects=subjects, out="run").rows_reused == 1
    stored = json.loads((tmp_path / "run/run.json").read_text())["settings"]
    assert stored["data"] == stored["templates"] == stored["subjects"] == "array in memory"
    with pytest.raises(EarsweepError, match="the templates changed"):
        sweep(CLEAR, subjects=NAMES)
    with pytest.raises(EarsweepError, match="the pairs changed"):
        sweep(NOISY, subjects=np.roll(NAMES, 1))


def test_subjects_come_from_a_text_or_array_file():
    np.save("y.npy", IDS)
    assert sweep(templates="x.npy", subjects="y.npy") == expected()
    assert sweep("x.npy", subjects=write("y.txt", "", *NAMES[1:-1], "", ""), out="b") == expected(
        slice(1, -1)
    )


def test_scores_reopens_files_and_says_when_it_cannot(tmp_path, monkeypatch):
    ids = np.arange(1600) // 8  # more pairs than a run stores
    values = np.random.default_rng(1).normal(size=(1600, 4))
    np.save("x.npy", values)
    sweep("x.npy", labels=write("l.csv", "subject", *ids), out="files")
    sweep(values, subjects=ids, out="memory")
    with pytest.raises(EarsweepError, match=r"memory: was swept from arrays in memory.*savez"):
        earsweep.scores("memory", out="s.zarr")
    monkeypatch.chdir("files")
    assert earsweep.scores(".", out="../s.zarr").exists()
    write(tmp_path / "l.csv", "subject", *np.roll(ids, 1))
    with pytest.raises(EarsweepError, match="the pairs changed"):
        earsweep.scores(".", out="../t.zarr")


@pytest.mark.parametrize(
    ("data", "settings", "cause"),
    [
        ("x.npy", {"size": 64, "weights": "w.pth"}, "Leave out --size, --weights"),
        ("x.npy", {"norms": "whole", "random_weights": True}, "Leave out --random-weights, --norms"),
        (NOISY, {"layers": "a", "subjects": NAMES}, "Leave out --layers"),
        (".", {"labels": "l.csv", "model": "hog"}, "Leave out --labels"),
        (".", {"subjects": IDS, "model": "hog"}, "Leave out --subjects"),
        ("x.npy", {"templates": NOISY}, "not both"),
        (None, {}, "DATA is missing"),
        ("x.npy", {}, "no `subjects`.*--labels"),
        ("x.npy", {"labels": "l.csv", "subjects": NAMES}, "both --subjects and --labels"),
        ("x.npy", {"labels": "l.csv", "subject_pattern": "s"}, "both --labels and --subject-pattern"),
        ("x.npy", {"subjects": NAMES[1:]}, "39 labels"),
        ("x.npy", {"subjects": np.eye(10)[IDS]}, "a row has 10 labels"),
        ("x.npy", {"subjects": set(PATHS)}, "not a sequence"),
        ("x.npy", {"subjects": [None, *NAMES[1:]], "strict": True}, "has no subject.*--strict"),
        ("absent.npy", {"subjects": NAMES}, "No such file"),
        (NOISY.reshape(40, 2, 16), {"subjects": NAMES}, r"shape \(40, 2, 16\)"),
        ([[1, 2], [3]], {"subjects": "l.csv"}, "holds no templates"),
        (PATHS, {"subjects": NAMES}, "holds no templates"),
        (0 * NOISY, {"subjects": NAMES}, "every template is all zero"),
    ],
)
def test_what_does_not_fit_is_an_error(data, settings, cause):
    write("l.csv", "subject", *NAMES)
    with pytest.raises(EarsweepError, match=cause):
        sweep(data, **settings)


class Trap:
    def __reduce__(self):
        return open, ("unpickled", "w")


def test_no_pickle_is_loaded(tmp_path):
    np.save("trap.npy", np.array([Trap()] * 40))
    np.savez("trap.npz", templates=NOISY, subjects=np.array([Trap()] * 40))
    for data, name in [
        ("trap.npy", "subjects"),
        ("trap.npz", "labels"),
        ("x.npy", "subjects"),
        ("x.npy", "labels"),
    ]:
        with pytest.raises(EarsweepError, match=r"trap\.np"):
            sweep(data, **{name: "trap.npy"})
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize("form", ["nan", "text", "empty", "null", "mat", "cells", "none", "masked", "csv"])
def test_unknown_subjects_are_left_out_with_a_warning(tmp_path, caplog, form):
    floats = np.where(IDS < 6, IDS, np.nan)
    nulls = [*NAMES[:24], *[None] * 16]
    data, settings = "t.npz", {}
    if form in ("nan", "text", "empty"):
        subjects = {"nan": floats, "text": floats.astype(str), "empty": [*NAMES[:24], *["", " "] * 8]}[form]
        np.savez(data, templates=CLEAR, subjects=subjects)
    elif form == "null":
        parquet.write_table(pa.table({"templates": list(CLEAR), "subjects": nulls}), data := "t.parquet")
    elif form in ("mat", "cells"):
        cells = np.array([*NAMES[:24], *["", np.nan] * 8], object)
        savemat(data := "t.mat", {"templates": CLEAR, "subjects": floats if form == "mat" else cells})
    elif form == "csv":
        data, settings = CLEAR, {"labels": write("l.csv", "subject,side", *(f"{s or ''},L" for s in nulls))}
    else:
        data, settings = CLEAR, {"subjects": nulls if form == "none" else np.ma.masked_greater(IDS, 5)}
    assert sweep(data, **settings) == (0, 36)
    assert "16 of 40 rows are skipped (has no subject)" in caplog.text


def test_zero_templates_are_skipped_and_listed(caplog):
    np.savez("t.npz", templates=CLEAR * (np.arange(40) % 5 > 0)[:, None], paths=PATHS, subjects=IDS)
    result = earsweep.sweep("t.npz", out="run", max_skipped=0.2)
    assert result.skipped == [(path, "its template is all zero") for path in PATHS[::5]]
    assert result.rows[0].eer == earsweep.evaluate("t.npz", max_skipped=0.2).eer == 0
    assert "8 of 40 rows are skipped" in caplog.text


def test_labels_and_paths_follow_a_manifests_rules(tmp_path):
    given = [1, 1.0, b"1", "1 ", "Jose\u0301", "Jos\u00e9".encode(), np.float32(2), -1]
    samples = load_templates(NOISY[:8], subjects=given).samples
    assert samples.columns["subject"] == [*"1111", "Jos\u00e9", "Jos\u00e9", "2"]
    np.savez("t.npz", templates=NOISY, subjects=NAMES, paths=[*PATHS[:-1], "./s0/0.jpg"])
    with pytest.raises(EarsweepError, match=r"row 39.*s0/0.jpg.*row 0"):
        load_templates(tmp_path / "t.npz")


@pytest.mark.parametrize(
    ("factor", "dtype"),
    [(1e20, "f4"), (1e-25, "f4"), (1e300, "f8"), (1e-300, "f8"), (np.logspace(-99, 99, 40)[:, None], "f8")],
)
def test_the_scale_of_templates_changes_no_figure(tmp_path, factor, dtype):
    values = (NOISY * factor).astype(dtype)
    write_templates(tmp_path / "t.npz", TemplateFile(values, PATHS, NAMES, about={"scale": 1.0}))
    assert sweep(values, subjects=NAMES) == expected()
    assert sweep("t.npz", out="edited") == expected()
    (best,) = earsweep.match("t.npz", "t.npz", top=1)[-1].candidates
    assert (best.path, best.score) == (PATHS[-1], pytest.approx(1))


def test_the_examples_in_the_docs_run(capsys):
    page = (ROOT / "docs/features.md").read_text()
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, {})
    for line in re.findall(r"(?m)^earsweep ((?:sweep|evaluate) .*)", page):
        call(*line.split())
    assert capsys.readouterr().out.startswith("200 4750 ")
