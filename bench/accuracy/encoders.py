"""The AUC and the genuine accept rates of template files of unseen people, with intervals. Prints JSON."""

import argparse
import json
from pathlib import Path

import numpy as np

import earsweep
from earsweep.evaluation.accept_rates import accept_rates
from earsweep.evaluation.thresholds import Fold
from earsweep.store.templates import read_templates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help="from `embed`, with one subject per person")
    for path in parser.parse_args().files:
        measured, file = earsweep.evaluate(path), read_templates(path)
        if measured.training.left_out:
            parser.error(f"{path}: the encoder learned from some of these people")
        subjects = np.unique(file.subjects, return_inverse=True)[1]
        aucs = {name: getattr(measured, name) for name in ("auc", "auc_low", "auc_high")}
        rates = accept_rates([Fold(file.floats(), subjects, subjects)])
        print(json.dumps({"file": path.name, **aucs, "accept_rates": rates}))


if __name__ == "__main__":
    main()
