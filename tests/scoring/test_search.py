"""The tile loop of probes against a gallery, with each of its reducers."""

from functools import partial

import numpy as np
import pytest
import torch

from earsweep.scoring.gallery_reducers import (
    BestEntries,
    BestSubjects,
    PairsAccepted,
    Subjects,
    SubjectsAccepting,
)
from earsweep.scoring.search import Selection, search
from earsweep.store.templates import FORMAT, TemplateFile

pytestmark = pytest.mark.quick

CPU = torch.device("cpu")
THRESHOLDS = np.float32([-6, -0.5, 0, 3, 8, 1000])  # scores are whole numbers, so many lie at these


def selection(values, rows=None, about=None):
    about = {"format": FORMAT} if about is None else about
    return Selection(TemplateFile(values, [""] * len(values), [""] * len(values), about=about), rows)


def joined(parts):
    return [np.concatenate(each) for each in zip(*parts, strict=True)]


@pytest.fixture(params=[(40, 7), (90, 1), (700, 768), (1500, 1000)], ids=str)
def drawn(request, tune):
    """A gallery, its probes and their subjects. The parameters are its entries, and those of one tile."""
    entries, width = request.param
    tune(
        MATCH_GALLERY=width, MATCH_PROBES=5 if entries < 100 else 200, MATCH_HELD=12 if entries < 100 else 512
    )
    random = np.random.default_rng(entries)
    of_entries = np.unique(np.sort(random.integers(entries // 3, size=entries)), return_inverse=True)[1]
    subjects = Subjects(of_entries, random.integers(-1, of_entries[-1] + 1, 26).clip(max=[-1, 9999] * 13))
    gallery, probes = (random.integers(-2, 3, (count, 8)).astype(np.float32) for count in (entries, 26))
    return gallery, probes, subjects


def by_subject(gallery, probes, subjects):
    """Return each probe's score against its own subject, and [probes, subjects] against the others."""
    scores, names = probes @ gallery.T, np.unique(subjects.of_entries)
    best = np.stack([scores[:, subjects.of_entries == name].max(1) for name in names], 1)
    is_own = subjects.of_probes[:, None] == names
    return np.where(is_own, best, -np.inf).max(1), np.where(is_own, -np.inf, best)


@pytest.mark.parametrize("count", [1, 2, 9])
def test_the_best_entries_come_first_and_equal_ones_in_gallery_order(drawn, count):
    gallery, probes, _ = drawn
    done, expected = [], probes @ gallery.T
    reducer = partial(BestEntries, count, CPU)
    scores, entries = joined(search(selection(gallery), selection(probes), reducer, CPU, done.append))
    np.testing.assert_array_equal(scores, -np.sort(-expected)[:, :count])
    np.testing.assert_array_equal(scores, np.take_along_axis(expected, entries, 1))
    assert (np.diff(entries)[np.diff(scores) == 0] > 0).all() and sum(done) == expected.size


@pytest.mark.parametrize("count", [2, 10])
def test_a_subject_scores_by_its_best_entry_and_a_tie_counts_against_the_probe(drawn, count):
    gallery, probes, subjects = drawn
    own, others = by_subject(*drawn)
    reducer = partial(BestSubjects, subjects, count, CPU)
    found = joined(search(selection(gallery), selection(probes), reducer, CPU, edges=subjects.edges))
    ranks = 1 + (others >= own[:, None]).sum(1).clip(max=count)
    np.testing.assert_array_equal(found, [own, others.max(1), ranks])


def test_each_other_subject_that_reaches_a_threshold_counts_once(drawn):
    gallery, probes, subjects = drawn
    reducer = partial(SubjectsAccepting, subjects, THRESHOLDS, CPU)
    parts = search(selection(gallery), selection(probes), reducer, CPU, edges=subjects.edges)
    expected = (by_subject(*drawn)[1][..., None] >= THRESHOLDS).sum(1)
    np.testing.assert_array_equal(np.concatenate([*parts]), expected)


def test_accepted_pairs_are_counted_by_class_and_no_image_meets_itself(drawn):
    gallery, _, subjects = drawn
    names = np.random.default_rng(0).permutation(subjects.of_entries)
    reducer = partial(PairsAccepted, names, THRESHOLDS, CPU)
    found = np.concatenate([*search(selection(gallery), selection(gallery), reducer, CPU)])
    accepted, same = (gallery @ gallery.T)[..., None] >= THRESHOLDS, names[:, None] == names
    for genuine, pairs in enumerate((~same, same & ~np.eye(len(names), dtype=bool))):
        np.testing.assert_array_equal(found[:, genuine], (accepted & pairs[..., None]).sum(1))


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.float64])
def test_chosen_rows_are_scaled_if_they_are_ours_and_get_unit_length_if_not(dtype):
    values, rows = np.random.default_rng(0).integers(-99, 99, (9, 8)), np.array([7, 2, 2, 5, 0])
    own = values[rows[1:4]]
    lengths = np.linalg.norm(own, axis=1, keepdims=True)
    for about, expected in (({"format": FORMAT, "scale": 50}, own / 50), ({}, own / lengths)):
        found = selection(values.astype(dtype), rows, about).load(range(1, 4), torch.float32, CPU)
        np.testing.assert_allclose(found, expected, rtol=1e-6)
