"""What an encoder's `quality` is worth, from the template files that `embed` wrote. Prints JSON.

It gives the FNMR of EARS at its EER's threshold, after dropping the worst fifth of the images and a random
fifth, and the AUC with which quality tells EARS from each file of other pictures.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

import earsweep
from earsweep.store.templates import read_templates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ears", type=Path)
    parser.add_argument("others", type=Path, nargs="*")
    args = parser.parse_args()
    ears = read_templates(args.ears)
    quality, values, subjects = ears.columns["quality"], ears.floats(), np.array(ears.subjects)
    a, b = np.nonzero(np.triu(subjects[:, None] == subjects, 1))
    rejected = (values @ values.T)[a, b] < earsweep.evaluate(args.ears).threshold_at_eer

    def fnmr_without_worst(ranking: np.ndarray) -> float:
        kept = ranking >= np.quantile(ranking, 0.2)
        return rejected[kept[a] & kept[b]].mean()

    random = [fnmr_without_worst(ranking) for ranking in np.random.default_rng(0).random((200, len(quality)))]
    fnmr = {"all": rejected.mean(), "by_quality": fnmr_without_worst(quality), "at_random": np.mean(random)}
    aucs = {}
    for path in args.others:
        other = read_templates(path).columns["quality"]
        aucs[path.stem] = roc_auc_score([1] * len(quality) + [0] * len(other), np.r_[quality, other])
    print(json.dumps({"fnmr": fnmr | {"lowest_at_random": min(random)}, "auc": aucs}, indent=1))


if __name__ == "__main__":
    main()
