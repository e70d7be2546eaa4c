from itertools import combinations
from pathlib import Path

import numpy as np
import pytest

from earsweep import EarsweepError
from earsweep.data.pairs import AllPairs, FirstSecond, listed
from earsweep.data.protocols import read_protocol
from earsweep.data.samples import Samples
from earsweep.data.trials import trial_list

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("seed", range(5))
def test_all_pairs_numbers_each_pair_once(seed):
    subjects = np.random.default_rng(seed).integers(7, size=25)
    trials = trial_list(AllPairs(subjects))
    assert sorted(map(tuple, np.sort(trials.pairs))) == list(combinations(range(25), 2))
    assert (trials.genuine == np.equal(*subjects[trials.pairs].T)).all()


def test_first_second_gives_the_papers_counts():
    protocol = FirstSecond(np.repeat(np.arange(172), [10] * 170 + [9] * 2))
    assert (protocol.count(True), protocol.count(False)) == (7722, 29412)


def test_first_second_follows_sample_order_and_a_lone_image_only_enrols():
    protocol = FirstSecond(np.array([0, 1, 2, 1, 0]))
    assert listed(protocol).pairs.tolist() == [[0, 4], [1, 3], [0, 3], [1, 4], [2, 4], [2, 3]]


def test_a_large_trial_list_is_a_fixed_even_sample():
    subjects = np.arange(28412) // 173
    trials = trial_list(AllPairs(subjects))
    assert trials.genuine.sum() == (~trials.genuine).sum() == 2**17
    assert len(np.unique(trials.pairs, axis=0)) == 2**18
    assert (trials.genuine == np.equal(*subjects[trials.pairs].T)).all()
    per_subject = np.bincount(subjects[trials.pairs[~trials.genuine]].ravel())[:-1]
    assert per_subject.min() > 0.85 * per_subject.mean()
    # Runs of different releases are fused on this list, so the draw may never change.
    assert trials.pairs.sum(0).tolist() == [3093626644, 4350307039]


@pytest.fixture
def pair_list(tmp_path):
    samples = Samples(Path("set"), "", {"path": ["a/1", "a/2", "b/1", "b/2"], "subject": list("aabb")})

    def read(text):
        (tmp_path / "pairs.csv").write_text("Path A;Path B\n" + text)
        return read_protocol(str(tmp_path / "pairs.csv"), samples.without({3: "damaged"}))

    return read


def test_a_pair_list_drops_pairs_of_skipped_images_and_says_so(pair_list, caplog):
    assert pair_list("a\\2;a/1\nb/2;a/1\nb/1;a/1\n").pairs.tolist() == [[1, 0], [2, 0]]
    assert "1 pairs are dropped" in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"), [("a/1;a/3", "line 2: a/3 is not a sample"), ("a/1;a/1", "itself")]
)
def test_a_faulty_pair_is_refused(pair_list, text, cause):
    with pytest.raises(EarsweepError, match=cause):
        pair_list(text)
