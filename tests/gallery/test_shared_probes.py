"""A gallery against probes: the images that both hold, and the subjects that they spell differently."""

from dataclasses import replace

import numpy as np
import pytest

import earsweep
from earsweep import EarsweepError
from tests.gallery.sites import people, save

pytestmark = pytest.mark.quick

EVERYONE = people(0, 20, 3, values=64)
NUMBERS = np.arange(20)


def others(name, values, prefix="", spelling="s{}"):
    """Write [subjects, images, values] as another system would, with no digests."""
    subjects = [spelling.format(number) for number in NUMBERS.repeat(values.shape[1])]
    paths = [f"{prefix}{subject}/{row % values.shape[1]}.jpg" for row, subject in enumerate(subjects)]
    np.savez(name, templates=values.reshape(len(paths), -1), subjects=subjects, paths=paths)
    return name


@pytest.mark.parametrize("form", ["same", "renamed", "fp16", "scaled", "int8", "again", "pooled"])
def test_probes_that_are_enrolled_are_left_out_and_listed(form):
    entries = EVERYONE[:, :1]
    gallery = {
        "same": lambda: others("g.npz", entries),
        "renamed": lambda: others("g.npz", entries, "copy/"),
        "fp16": lambda: others("g.npz", entries.astype("f2"), "copy/"),
        "scaled": lambda: others("g.npz", 7.3 * entries, "copy/"),
        "int8": lambda: save("g.npz", entries, dtype=np.int8, encoder=""),
        "again": lambda: others("g.npz", entries + 0.02 * np.roll(entries, 1, 2)),
        "pooled": lambda: (
            earsweep.enrol(
                others("e.npz", np.hstack([entries, people(1, 20, 1, 64)])), gallery="g.npz", pool=True
            ).gallery
        ),
    }[form]()
    # These have the entries' paths, and are other images.
    fair = earsweep.evaluate(gallery=gallery, probes=others("p.npz", EVERYONE[:, 1:]))
    found = earsweep.evaluate(gallery=gallery, probes=others("all.npz", EVERYONE))
    assert fair.mated == 40 and replace(found, skipped=[]) == fair
    assert found.skipped == [(f"s{number}/0.jpg", "is in the gallery itself") for number in NUMBERS]


def test_an_images_digest_finds_it_whatever_its_template():
    digests = np.array([f"{number:016}" for number in range(40)])
    gallery = save("g.npz", EVERYONE[:, :1], columns={"digests": digests[::2]})
    probes = save("p.npz", EVERYONE[:, 1:], columns={"digests": digests})
    assert earsweep.evaluate(gallery=gallery, probes=probes).mated == 20


def test_templates_that_all_lie_close_together_are_no_copies():
    narrow = 1 + 0.01 * EVERYONE
    assert (
        earsweep.evaluate(gallery=others("g.npz", narrow[:, :1]), probes=others("p.npz", narrow)).mated == 40
    )


def test_a_gallery_against_itself_is_refused():
    with pytest.raises(EarsweepError, match="every probe is in the gallery"):
        earsweep.evaluate(gallery=save("g.npz", EVERYONE), probes="g.npz")


@pytest.mark.parametrize(
    ("enrolled", "asked"), [("{:02}", "{}"), ("s{}", "s{:03}"), ("s{}", "S{}"), ("{}", "{}.0")]
)
def test_subjects_that_the_two_files_spell_differently_are_named(enrolled, asked):
    gallery, probes = (
        others("g.npz", EVERYONE[:, :1], "", enrolled),
        others("p.npz", EVERYONE[:, 1:], "", asked),
    )
    with pytest.raises(
        EarsweepError, match=f"g.npz and p.npz .*`{enrolled.format(1)}` and `{asked.format(1)}`"
    ):
        earsweep.evaluate(gallery=gallery, probes=probes)
