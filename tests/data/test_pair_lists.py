import shutil
from itertools import combinations, pairwise
from pathlib import Path

import numpy as np
import pytest

import earsweep
from earsweep import EarsweepError
from earsweep.data.pair_lists import with_listed_subjects
from earsweep.data.protocols import read_protocol
from earsweep.data.samples import Samples
from tests.support import metrics

pytestmark = pytest.mark.quick

PATHS = ["set/Al_B/Al_B_0001.jpg", "set/Al_B/Al_B_0002.jpg", "set/Cy/Cy_0001.png"]
SAMPLES = Samples(Path("data"), "", {"path": PATHS, "subject": ["Al_B", "Al_B", "Cy"]})


def read(folder, text, samples=SAMPLES):
    (folder / "pairs.txt").write_text(text.format(*PATHS))
    return read_protocol(str(folder / "pairs.txt"), samples)


def unlabelled(count):
    return Samples(Path("data"), "", {"path": [f"{n}.jpg" for n in range(count)], "subject": [""] * count})


@pytest.mark.parametrize(
    "text",
    [
        "1 {0} {1}\n0 {1} {2}\n",
        "label enrol test\n1  {0}  {1} \n\n0 {1} {2}",
        "{0}\t{1}\t1\n{1}\t{2}\t0\n",
        "{0} {1} target\n{1} {2} nontarget\n",
        "Pairs of 2026/27\nimg1;img2;same\n{0};{1};TRUE\n{1};{2};FALSE\n",
        "{0},{1}\n{1},{2}\n",
        "{0},{1},1.000e+00\n{1},{2},0.000e+00\n",
        "path_b,fold,Label,path_a\n{1},3,1,{0}\n{2},4,,{1}\n",
        "path_a,path_b,label\n{0},{1},easy\n{1},{2},hard\n",
        "Al_B/Al_B_0001.jpg Al_B/Al_B_0002.jpg 1\nAl_B/Al_B_0002.jpg Cy/Cy_0001.png 0\n",
        "1\t1\nAl_B\t1\t2\nAl_B\t2\tCy\t1\n",
        "Al_B 1 2\nAl_B 2 Cy 1\n",
        "name,imagenum1,imagenum2,\nAl_B,1,2,\nAl_B,2,Cy,1\n",
    ],
)
def test_every_form_of_list_gives_the_same_pairs(tmp_path, text):
    assert read(tmp_path, text).pairs.tolist() == [[0, 1], [1, 2]]


def test_a_folder_of_lists_is_one_protocol(tmp_path):
    for name, line in ("a.txt", "{0} {1} 1"), ("b.txt", "{1} {2} 0"), ("notes.md", "no pair"):
        (tmp_path / name).write_text(line.format(*PATHS))
    assert read_protocol(str(tmp_path), SAMPLES).pairs.tolist() == [[0, 1], [1, 2]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "path_a,path_b,genuine\n{0},{1},1\n\n{1},{2},1\n",
            "line 4: calls .* a genuine pair.* `Al_B` and `Cy`",
        ),
        ("path_a,path_b,label\n{0},{1},0\n", "line 2: calls .* an impostor pair"),
        ("0 {0} {1}\n", "line 1: calls"),
        ("l {0} {1}\n0 {1} {2}\n", "line 1: `l` is no label"),
        ("1 {0} {1} 0.9\n0 {1} {2}\n", "line 1: is no pair"),
        ("1 {0}\n0 {1} {2}\n", "line 1: is no pair"),
        ("1 {0} {1}\n0 {1}\n", "line 2: `path_b` is empty"),
        ("{0} {1}\n{1} {2} 1\n", "line 2: has more cells"),
        ("Al_B 1 2\nAl_B 1 Cy 2\n", "line 2: Cy_0002 is not a sample"),
        ("Al_B 1 2\nAl_B 1 Cy\n", "line 2: write `name 1 2`"),
        ("", "lists no pair"),
    ],
)
def test_a_faulty_list_is_refused_with_its_line(tmp_path, text, cause):
    with pytest.raises(EarsweepError, match=cause):
        read(tmp_path, text)


@pytest.mark.parametrize("seed", range(5))
def test_subjects_are_the_groups_that_genuine_pairs_connect(tmp_path, seed):
    random = np.random.default_rng(seed)
    truth = random.integers(4, size=60)
    chains = [random.permutation(np.flatnonzero(truth == subject)) for subject in range(4)]
    lines = [f"1 {a}.jpg {b}.jpg\n" for chain in chains for a, b in pairwise(chain)]
    (tmp_path / "pairs.txt").write_text("".join(random.permutation(lines)))
    found = with_listed_subjects(unlabelled(60), str(tmp_path / "pairs.txt")).subjects
    assert (np.equal.outer(found, found) == np.equal.outer(truth, truth)).all()


@pytest.mark.parametrize(
    ("last", "cause"), [("0", "line 3: .* but genuine pairs connect them"), ("", "line 3: has no label")]
)
def test_labels_that_give_no_subjects_are_refused(tmp_path, last, cause):
    (tmp_path / "pairs.txt").write_text(f"0.jpg,1.jpg,1\n1.jpg,2.jpg,1\n0.jpg,2.jpg,{last}\n")
    with pytest.raises(EarsweepError, match=cause):
        with_listed_subjects(unlabelled(3), str(tmp_path / "pairs.txt"))


@pytest.mark.parametrize("as_manifest", [False, True])
def test_a_labelled_list_on_images_without_subjects_gives_the_figures_of_all_pairs(
    ears, job, tmp_path, as_manifest
):
    (flat := tmp_path / "flat").mkdir()
    subjects = {}
    for number, file in enumerate(sorted(ears.glob("*/*"))):
        subjects[shutil.copy(file, flat / f"ear{number}.jpg").name] = file.parent
    lines = (f"{a}\t{b}\t{int(subjects[a] == subjects[b])}\n" for a, b in combinations(subjects, 2))
    (tmp_path / "pairs.tsv").write_text("".join(lines))
    (flat / "set.csv").write_text("\n".join(["path", *subjects]))
    data = flat / "set.csv" if as_manifest else flat
    listed = earsweep.sweep(data, **job | {"protocol": tmp_path / "pairs.tsv", "out": tmp_path / "listed"})
    # The images come in another order, so rounding may swap two scores, which is 5e-6 of the AUC.
    np.testing.assert_allclose(metrics(listed), metrics(earsweep.sweep(ears, **job)), atol=1.1e-5)
