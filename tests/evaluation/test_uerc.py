"""UERC's layouts, the figures of 2023, and the features file of 2026."""

import numpy as np
import pytest

import earsweep
from earsweep import EarsweepError
from earsweep.data.reading import read_samples
from earsweep.store.templates import TemplateFile, write_templates
from tests.support import call

pytestmark = pytest.mark.quick

# AUC, EER, FNMR at an FMR of 1% and rank-1 in per cent, as the challenge's kit gives them for `templates`.
KIT = {
    "f asian": [89.78798, 15.093203, 77.252501, 66.767372],
    "f white": [87.865405, 18.466407, 81.436182, 61.111111],
    "m asian": [87.908939, 17.754332, 85.607979, 64.542936],
    "m white": [91.198897, 16.367149, 79.910829, 69.252078],
    "all all": [88.855135, 16.795082, 80.988465, 36.344086],
}
KIT_GINI, KIT_RANKING = 3.851307, 14.286449


@pytest.fixture
def templates(tmp_path):
    """Enough images for fp32 scores to tie, which would move the figures."""
    random = np.random.RandomState(0)
    subjects = np.sort(random.randint(30, size=3000))
    values = random.normal(size=(3000, 512)) + 0.2 * random.normal(size=(30, 512))[subjects]
    np.savez(
        tmp_path / "t.npz", templates=values, paths=[f"{s:04}/{row}.png" for row, s in enumerate(subjects)]
    )
    return tmp_path / "t.npz"


def annotations(file, header="subject\tgender\tethnicity", separator="\t"):
    rows = [(f"{n:04}", "fm"[n % 2], "other" if n > 27 else ("asian", "white")[n // 14]) for n in range(30)]
    file.write_text("\n".join([header, *map(separator.join, rows)]) + "\n")
    return file


@pytest.mark.parametrize(
    ("header", "separator"),
    [("subject\tgender\tethnicity", "\t"), ("id;Gender;Ethnicity", ";"), ("a\tb\tc", "\t")],
)
def test_the_figures_of_2023_are_the_kits(templates, tmp_path, device, header, separator):
    labels = annotations(tmp_path / "public_annotations.csv", header, separator)
    found = earsweep.evaluate(
        templates, protocol="uerc2023", labels=labels, device=device, out=tmp_path / "o"
    )
    ours = {
        f"{g.gender} {g.ethnicity}": [100 * x for x in (g.auc, g.eer, g.fnmr_at_1e_2, g.rank1)]
        for g in found.groups
    }
    assert list(ours) == list(KIT)
    np.testing.assert_allclose(list(ours.values()), list(KIT.values()), atol=1e-5)
    assert (100 * found.gini, 100 * found.ranking) == pytest.approx((KIT_GINI, KIT_RANKING), abs=1e-5)
    assert found.eer == found.groups[-1].eer and found.groups[-1].subjects == 28


def test_without_annotations_there_is_no_ranking_and_a_sweep_says_what_to_do(population, tmp_path, caplog):
    found = earsweep.evaluate(population.file, protocol="uerc2023")
    assert (len(found.groups), found.gini, found.ranking) == (1, None, None) and "--labels" in caplog.text
    assert "Rank-1" in call("evaluate", population.file, "--protocol", "uerc2023").stdout
    with pytest.raises(EarsweepError, match="is for `evaluate`"):
        earsweep.sweep(population.file, protocol="uerc2023", out=tmp_path / "run")


@pytest.mark.parametrize("place", ["data/public/dataset_split.csv", "runs/train_val_test_splits.csv"])
@pytest.mark.parametrize("root", ["data", "data/public"])
def test_annotations_and_splits_become_columns(tmp_path, place, root, caplog):
    names = ["0001/a.png", "0001/b.jpg", "0014/a.png", "0099/a.png"]
    for name in names:
        (file := tmp_path / "data/public" / name).parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    annotations(tmp_path / "data/public_annotations.csv")
    (tmp_path / place).parent.mkdir(exist_ok=True)
    (tmp_path / place).write_bytes(b"0001/a.png\ttrain\r\n0001\\b.jpg\tval\r\n0014/a.png\ttest\r\n")
    samples = read_samples(tmp_path / root)
    assert samples.layout == "UERC 2023 and 2026" and samples.columns["split"] == ["train", "val", "test", ""]
    assert "gives no split to 1 of the 4 images" in caplog.text
    assert samples.columns["gender"] == ["m", "m", "f", ""]
    assert samples.columns["ethnicity"] == ["asian", "asian", "white", ""]


def test_the_features_file_has_every_image_under_the_kits_name(tmp_path, caplog):
    paths, about = ["a.png", "sequestered_anonymized/0/b.png"], {"skipped": [["0/c.png", "damaged"]]}
    write_templates(tmp_path / "t.npz", TemplateFile(np.eye(2, dtype="f2"), paths, ["", ""], about=about))
    features = np.load(
        earsweep.submission(tmp_path / "t.npz", out=tmp_path / "f.npy"), allow_pickle=True
    ).item()
    assert {name: each.tolist() for name, each in features.items()} == {
        "0/a.png": [1, 0],
        "0/b.png": [0, 1],
        "0/c.png": [0, 0],
    }
    assert "zeros" in caplog.text
    np.save(tmp_path / "bare.npy", np.eye(2))
    with pytest.raises(EarsweepError, match="has no `paths`"):
        earsweep.submission(tmp_path / "bare.npy", out=tmp_path / "g.npy")
