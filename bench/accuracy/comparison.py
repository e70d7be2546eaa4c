"""How often `compare` calls two equally good systems different, at the 5% level. Prints JSON.

Both systems see the same images. Each has its own view of every person, and its own noise.
"""

import argparse
import json

import numpy as np

from earsweep.data.pairs import AllPairs
from earsweep.data.trials import trial_list
from earsweep.evaluation.comparison import System, compare_systems
from earsweep.evaluation.sorted_scores import SortedScores

VALUES = 24


def p_value(seed: int, people: int, images: int, shared: float, advantage: float = 0.0) -> float:
    """Simulate two systems that have `shared` of their variance in common, and test them."""
    random = np.random.default_rng(seed)
    subjects = np.arange(people * images) // images
    trials = trial_list(AllPairs(subjects))
    difficulty = random.uniform(0.7, 1.5, people)[subjects, None]
    persons, noises = random.normal(size=(3, people, VALUES)), random.normal(size=(3, len(subjects), VALUES))
    systems = []
    for own, gain in ((1, 0.8), (2, 0.8 + advantage)):
        person, noise = (
            shared**0.5 * each[0] + (1 - shared) ** 0.5 * each[own] for each in (persons, noises)
        )
        values = gain * person[subjects] + difficulty * noise
        values /= np.linalg.norm(values, axis=1, keepdims=True)
        scores = (values @ values.T)[tuple(trials.pairs.T)]
        curve, metrics = SortedScores(scores, trials.genuine).measure()
        systems.append(System(str(own), metrics, scores, curve.fmr, curve.fnmr))
    (difference,) = compare_systems(systems, subjects[trials.pairs], trials.genuine)[1]
    assert difference.p is not None
    return difference.p


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500)
    parser.add_argument("--people", type=int, default=40)
    parser.add_argument("--images", type=int, default=5)
    given = parser.parse_args()
    cases = {"independent": (0.0, 0.0), "alike": (0.8, 0.0), "alike, and one better": (0.8, 0.1)}
    rejected = {
        name: np.mean(
            [p_value(seed, given.people, given.images, *case) < 0.05 for seed in range(given.trials)]
        )
        for name, case in cases.items()
    }
    print(json.dumps(rejected, indent=1))


if __name__ == "__main__":
    main()
