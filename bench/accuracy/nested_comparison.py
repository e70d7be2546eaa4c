"""How often a system that was chosen from many rows is called different from an equal one, at the 5% level.

All rows see the same images, and have `--shared` of their variance in common. `--advantage` adds signal to
one row of the first run. Prints the share of trials that each test rejects.
"""

import argparse
import json
from dataclasses import replace

import numpy as np

from earsweep.data.pairs import AllPairs
from earsweep.data.trials import trial_list
from earsweep.evaluation.comparison import System, compare_systems
from earsweep.evaluation.eer import exact_eer
from earsweep.evaluation.fold_bootstrap import FoldBootstrap, nested_test
from earsweep.evaluation.fusion import person_folds
from earsweep.evaluation.nested import fold_leaders, fold_masks

VALUES = 24


def simulate(
    random: np.random.Generator, subjects: np.ndarray, gains: np.ndarray, shared: float
) -> np.ndarray:
    """Make [rows, samples, VALUES] templates of unit length. A row's gain is the strength of its signal."""
    people = subjects.max() + 1
    person, noise = (
        shared**0.5 * random.normal(size=(count, VALUES))
        + (1 - shared) ** 0.5 * random.normal(size=(len(gains), count, VALUES))
        for count in (people, len(subjects))
    )
    values = (
        gains[:, None, None] * person[:, subjects] + random.uniform(0.7, 1.5, people)[subjects, None] * noise
    )
    return (values / np.linalg.norm(values, axis=2, keepdims=True)).astype(np.float32)


def p_values(
    seed: int, people: int, images: int, rows: int, shared: float, advantage: float = 0.0
) -> dict[str, float]:
    """Simulate two runs of `rows` rows and one named row, and test the first run against each."""
    subjects = np.arange(people * images) // images
    trials = trial_list(AllPairs(subjects))
    genuine, persons, folds = trials.genuine, subjects[trials.pairs], person_folds(subjects)[trials.pairs]
    gains = np.r_[0.8 + advantage, [0.8] * 2 * rows]
    places = trials.pairs @ [len(subjects), 1]
    scores = [
        (own @ own.T).take(places) for own in simulate(np.random.default_rng(seed), subjects, gains, shared)
    ]

    def system(name: str, own: list[np.ndarray]) -> System:
        eers = [exact_eer(each[genuine], each[~genuine]) for each in own]
        return System(name, {"eer": min(eers), "auc": 0.5}, own[np.argmin(eers)], np.empty(0), np.empty(0))

    runs = scores[:rows], scores[rows:-1]
    leaders = [fold_leaders(enumerate(run), folds, genuine).values() for run in runs]
    first, second = (
        replace(system(name, run), by_fold=[own[0].scores for own in found])
        for name, run, found in zip("ab", runs, leaders, strict=True)
    )
    systems = first, second, system("named", scores[-1:]), replace(first, name="in-sample", by_fold=None)
    p = {(each.a, each.b): each.p for each in compare_systems(systems, persons, genuine, folds)[1]}
    resampler = FoldBootstrap(fold_masks(folds, genuine), persons, genuine)
    best, runner_up = (resampler(own[place].scores for own in leaders[0]) for place in (0, 1))
    return {
        "against a named row": p["a", "named"],
        "against another run": p["a", "b"],
        "against its runner-up": nested_test(runner_up, best)["p"],
        "as if named beforehand": p["named", "in-sample"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    defaults = {"trials": 200, "people": 40, "images": 5, "rows": 100, "shared": 0.0, "advantage": 0.0}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    given = vars(parser.parse_args())
    found = [p_values(seed, **given) for seed in range(given.pop("trials"))]
    print(json.dumps({name: np.mean([each[name] < 0.05 for each in found]) for name in found[0]}, indent=1))


if __name__ == "__main__":
    main()
