import re
import shutil

import pytest

import earsweep
from earsweep.store.rows import best_rows
from earsweep.store.run import RunFolder

pytestmark = pytest.mark.quick


def opening(out):
    return re.search(r"</h1>\s*<p[^>]*>(.*?)</p>", (out / "report.html").read_text())[1]


def test_the_report_opens_with_the_best_layer_its_worth_and_what_was_not_tried(ears, job):
    result = earsweep.sweep(ears, orient="none", **job)
    (best,) = best_rows(result.rows, 1)
    first, worth, advice = opening(result.out).split(". ")
    assert f"{best.layer} under the {best.norm} norm" in first and f"{result.eer_nested:.2%}" in worth
    assert "--centre" in advice and "more people" in advice
    page = (result.out / "report.html").read_text()
    assert page.index("The best row on new people") < page.index("Details") < page.index("minCllr")

    earsweep.sweep(ears, orient="none", centre=True, norms="whole", overwrite=True, **job)
    assert "--centre" not in opening(result.out) and "--norms all" in opening(result.out)
    RunFolder(result.out).row_file(0).unlink()
    earsweep.report(result.out)
    assert "so far" in opening(result.out) and RunFolder(result.out).record()["paired_test"] is None


def test_one_row_is_no_choice_and_a_skipped_file_is_not_named(ears, tmp_path):
    data = shutil.copytree(ears, tmp_path / "data")
    (data / "001/kim.png").write_bytes(b"x")
    out = earsweep.sweep(
        data, model="hog", size=32, orient="none", no_pictures=True, out=tmp_path / "run"
    ).out
    assert not re.search("--centre|nested", opening(out)) and "fuse" in opening(out)
    page = (out / "report.html").read_text()
    assert "kim.png" not in page and "skipped.csv" in page and not (out / "tables/skipped.csv").exists()


def test_the_runner_up_is_tested_in_the_folds(ears, job, tmp_path):
    result = earsweep.sweep(ears, orient="none", layers="conv", norms="channel,channel-mean", **job)
    alone = [
        earsweep.sweep(
            ears, **job | {"out": tmp_path / norm}, orient="none", layers="conv", norms=norm
        ).eer_nested
        for norm in ("channel", "channel-mean")
    ]
    # Of two rows, each fold is measured with both.
    gap = RunFolder(result.out).record()["paired_test"]["gap"]
    assert gap == pytest.approx(sum(alone) - 2 * result.eer_nested) and gap
