import random
import re
import tracemalloc

import pytest

from earsweep import EarsweepError
from earsweep.core import limits
from earsweep.data.listing import natural_order
from earsweep.data.reading import read_samples
from tests.data.packing import pack

pytestmark = pytest.mark.quick


def write(root, form, names):
    if form == "tar":
        return pack(root / "set.tar", names)
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def test_natural_order_compares_text_without_case_and_numbers_by_value():
    def key(name):
        pieces = re.split(r"(\d+)", name.casefold())
        return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], name

    draw = random.Random(0)
    names = ["".join(draw.choices("0019aAß _.(\u0663", k=draw.randint(1, 7))) for _ in range(5000)]
    assert natural_order(names) == sorted(names, key=key)


def test_a_listed_image_takes_little_memory(tmp_path):
    write(tmp_path, "folder", [f"{n % 40}/{n}.jpg" for n in range(4000)])
    read_samples(tmp_path)
    tracemalloc.start()
    read_samples(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4000 * 150


@pytest.mark.parametrize("form", ["folder", "tar", "manifest"])
def test_a_caller_may_raise_the_limit(tmp_path, monkeypatch, form):
    monkeypatch.setattr(limits, "MAX_IMAGES", 2)
    data = write(tmp_path, form, names := ["a/1.jpg", "a/2.jpg", "b/1.jpg"])
    if form == "manifest":
        (data := tmp_path / "set.csv").write_text("\n".join(["path", *names]))
    assert len(read_samples(data, False, limit=3)) == 3
    with pytest.raises(EarsweepError, match="limit of 2 images"):
        read_samples(data, False)


@pytest.mark.parametrize("form", ["folder", "tar"])
@pytest.mark.parametrize(
    ("names", "subjects"),
    [
        ("a b", ""),
        ("set/ears/a set/ears/b", ""),
        ("1_a 1_b 2_a w x y z", ""),
        ("1_a 2_a 3_a", ""),
        ("trip/20240101_1 trip/20240101_2", ""),
        ("1_a 1_b 2_a", "1 1 2"),
        ("ann/1 bo/1 cover", "ann bo"),
    ],
)
def test_optional_subjects_are_read_only_where_there_are_some(tmp_path, form, names, subjects):
    samples = read_samples(write(tmp_path, form, [f"{name}.jpg" for name in names.split()]), None)
    assert samples.columns["subject"] == (subjects.split() or [""] * len(names.split()))
    assert samples.has_subjects == bool(subjects) and len(samples.files) == len(samples)


@pytest.mark.parametrize(("names", "cause"), [("train/a test/a", "ambiguous"), ("1_a 1_b 2_a x", r"x\.jpg")])
def test_optional_subjects_are_never_guessed(tmp_path, names, cause):
    with pytest.raises(EarsweepError, match=cause):
        read_samples(write(tmp_path, "folder", [f"{name}.jpg" for name in names.split()]), None)


def test_a_manifests_subjects_are_optional_unless_it_has_them_by_another_name(tmp_path):
    def read(column):
        (tmp_path / "set.csv").write_text(f"path,{column}\na.jpg,L\n")
        return read_samples(tmp_path / "set.csv", None)

    assert read("subject").has_subjects and not read("side").has_subjects
    for column in ("label", "ID", "identity", "class", "person", "subject_id"):
        with pytest.raises(EarsweepError, match="Rename that to `subject`"):
            read(column)
