from types import SimpleNamespace

import numpy as np
import pytest

from earsweep.data import trials


@pytest.fixture
def population(tmp_path):
    """Shuffled templates with columns. Their values are few powers of two, so fp32 scores are exact."""
    random, count = np.random.default_rng(0), 240
    subjects = random.integers(30, size=count)
    signs = np.sign(random.normal(size=(count, 256)) + 0.4 * random.normal(size=(30, 256))[subjects])
    columns = {
        "path": np.array([f"{subject}/{row}.png" for row, subject in enumerate(subjects)]),
        "subject": subjects.astype(str),
        "side": random.choice(["L", "R"], count),
        "session": random.integers(3, size=count).astype(str),
        "gender": np.array(["f", "m", "x"])[np.minimum(subjects // 14, 2)],
    }
    np.savez(file := tmp_path / "templates.npz", templates=signs / 16, paths=columns["path"])
    lines = [columns, *zip(*columns.values(), strict=True)]
    (labels := tmp_path / "labels.csv").write_text("".join(",".join(line) + "\n" for line in lines))
    a, b = np.triu_indices(count, 1)
    return SimpleNamespace(
        file=file,
        labels=labels,
        templates=signs / 16,
        columns=columns,
        pairs=(a, b),
        scores=(signs @ signs.T)[a, b] / 256,
        agree=lambda name: columns[name][a] == columns[name][b],
    )


@pytest.fixture
def sampled(monkeypatch):
    """The trial list is a sample, so whatever is exact has to come from the tiles."""
    monkeypatch.setattr(trials.trial_list, "__defaults__", (300,))
