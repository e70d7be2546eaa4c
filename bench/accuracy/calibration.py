"""Count the strangers that `match --fpir` accepts, on people that `calibrate` never saw. Prints JSON.

Each split calibrates on half of the people of a labelled template file. Half of the others are enrolled,
with all images but one, and the rest are strangers.

With --home, it also tries whether a threshold travels from that file's site to this one: as it is, after
centring each site on its own mean, and after normalising each score by a cohort of the site's people.
"""

import argparse
import json
import logging
import tempfile
from pathlib import Path

import numpy as np

import earsweep
from earsweep.evaluation.thresholds import pair_scores
from earsweep.store.templates import TemplateFile, read_templates, write_templates


def split_rates(file: TemplateFile, seed: int, fpir: float, pool: bool, folder: Path) -> tuple[float, float]:
    """Return the FPIR and the FNIR of one split."""
    subjects = np.array(file.subjects)
    names, firsts = np.unique(subjects, return_index=True)
    site, enrolled, _ = np.split(
        np.random.default_rng(seed).permutation(names), [len(names) // 2, -len(names) // 4]
    )
    in_site = np.isin(subjects, site)
    in_gallery = np.isin(subjects, enrolled) & ~np.isin(np.arange(len(subjects)), firsts)
    is_probe = ~in_site & ~in_gallery
    for name, rows in (("site", in_site), ("new", in_gallery), ("probes", is_probe)):
        write_templates(folder / f"{name}.npz", file.take(np.flatnonzero(rows).tolist()))
    calibration = earsweep.calibrate(folder / "site.npz", out=folder / "site.json").out
    gallery = earsweep.enrol(folder / "new.npz", gallery=folder / "gallery.npz", pool=pool).gallery
    found = earsweep.match(gallery, folder / "probes.npz", calibration=calibration, fpir=fpir)
    decisions = np.array([each.decision for each in found])
    is_mated = np.isin(subjects[is_probe], enrolled)
    return (decisions != "unknown")[~is_mated].mean(), (decisions != subjects[is_probe])[is_mated].mean()


def impostor_scores(file: TemplateFile) -> dict[str, np.ndarray]:
    """Score the pairs of every other subject in each way. The rest give the mean and the cohort."""
    subjects = np.unique(file.subjects, return_inverse=True)[1]
    values, cohort = (file.floats(subjects % 2 == half) for half in (0, 1))
    subjects = subjects[subjects % 2 == 0]
    against = values @ cohort.T
    normalised = (values @ values.T - against.mean(1)) / against.std(1)
    return {
        "as it is": pair_scores(values, subjects)[1],
        "centred": pair_scores(values - cohort.mean(0), subjects)[1],
        "cohort": (normalised + normalised.T)[subjects[:, None] < subjects] / 2,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", type=Path)
    parser.add_argument("--home", type=Path)
    parser.add_argument("--fpir", type=float, default=0.1)
    parser.add_argument("--splits", type=int, default=20)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    file = read_templates(args.templates)
    figures: dict[str, object] = {}
    for pool in (False, True):
        rates = []
        for seed in range(args.splits):
            with tempfile.TemporaryDirectory() as scratch:
                rates.append(split_rates(file, seed, args.fpir, pool, Path(scratch)))
        fpir, fnir = np.transpose(rates)
        summary = {"fpir": fpir.mean(), "lowest": fpir.min(), "highest": fpir.max(), "fnir": fnir.mean()}
        figures["pooled" if pool else "single images"] = summary
    if args.home:
        home, here = impostor_scores(read_templates(args.home)), impostor_scores(file)
        figures["fmr at the home threshold for 1e-3"] = {
            way: (here[way] >= np.quantile(home[way], 0.999)).mean() for way in home
        }
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
