"""The scores of other systems, from files or from memory."""

import sys
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from earsweep.core.errors import EarsweepError, first_line
from earsweep.data.csv_reader import require_size
from earsweep.data.labels import require_same_spelling
from earsweep.data.score_forms import list_form, table_form
from earsweep.data.score_reader import Decimals, ScoreReader


@dataclass(frozen=True)
class Scores:
    values: np.ndarray  # [T] float64; NaN where a comparison failed
    genuine: np.ndarray  # [T] bool
    people: np.ndarray | None = None  # [T, 2] numbers, where the file names the subjects
    source: str = ""  # for messages


def as_array(value: Any) -> np.ndarray:
    """Convert a tensor of any device and precision, a list of tensors or anything array-like to NumPy."""
    if (torch := sys.modules.get("torch")) is None:  # then nobody can have made a tensor
        return np.asarray(value)
    if isinstance(value, torch.Tensor):
        is_narrow = value.is_floating_point() and value.element_size() < 4  # NumPy has no bf16
        return (value.float() if is_narrow else value).detach().cpu().numpy()
    if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
        return np.array([*map(as_array, value)])
    return np.asarray(value)


def flat_scores(name: str, given: Any) -> np.ndarray:
    """Check that an array, a tensor or a list of any shape holds numbers, and flatten it. None is NaN."""
    try:
        scores = as_array(given)
        scores = scores.astype(float) if scores.dtype == object else scores
    except (ValueError, TypeError, RuntimeError) as error:  # ragged lists, and tensors that NumPy cannot read
        raise EarsweepError(f"{name}: not an array of scores ({first_line(error)}).") from error
    if scores.dtype.kind not in "fiu" or not scores.size:
        raise EarsweepError(f"{name}: needs at least one score, and numbers only.")
    if np.ma.is_masked(given):
        remedy = f"Pass {name}.filled(numpy.nan) if those comparisons failed, or else {name}.compressed()."
        raise EarsweepError(f"{name}: has masked scores. {remedy}")
    return scores.ravel()


def _load_vector(path: Path) -> np.ndarray:
    require_size(path)
    remedy = "Save one vector of scores with numpy.save."
    try:
        values = np.lib.format.open_memmap(path, "r")
    except Exception as error:  # NumPy raises many kinds, depending on the damage
        raise EarsweepError(f"{path}: is no sound array ({first_line(error)}). {remedy}") from error
    if values.squeeze().ndim > 1:
        raise EarsweepError(f"{path}: has the shape {values.shape}. {remedy}")
    return values


def _array_scores(name: str, given: Any) -> np.ndarray:
    scores = flat_scores(name, given).astype(float, copy=False)
    if (infinite := np.isinf(scores)).any():
        remedy = "Write a finite number, or NaN for a comparison that failed."
        raise EarsweepError(f"{name}: the score at index {infinite.argmax()} is infinite. {remedy}")
    return scores


def _usable(values: np.ndarray, genuine: np.ndarray, people: np.ndarray | None, names: list[str]) -> Scores:
    """Require a score of each class. `names` has each class's source."""
    scored = ~np.isnan(values)
    for name, kind, members in zip(names, ("genuine", "impostor"), (genuine, ~genuine), strict=True):
        if not (scored & members).any():
            raise EarsweepError(f"{name}: has no {kind} score. An EER needs both classes.")
    return Scores(values, genuine, people, " and ".join(dict.fromkeys(names)))


def read_score_lists(genuine: Any, impostor: Any) -> Scores:
    """Read each class's scores from a text file, a `.npy` file, an array, a tensor or a list."""
    decimals = Decimals()
    parts = [np.empty(0)]
    names, ends = [], []
    for kind, given in (("genuine", genuine), ("impostor", impostor)):
        names.append(str(given) if isinstance(given, Path) else kind)
        if not isinstance(given, Path):
            parts.append(_array_scores(kind, given))
        elif given.suffix.lower() == ".npy":
            parts.append(_array_scores(str(given), _load_vector(given)))
        else:
            parts += [scores for (scores,) in ScoreReader(given, list_form, decimals)]
        ends.append(sum(map(len, parts)))
    decimals.require_unambiguous()
    is_genuine = np.repeat([True, False], [ends[0], ends[1] - ends[0]])
    return _usable(np.concatenate(parts), is_genuine, None, names)


def _renumber(blocks: list[list[np.ndarray]], names: list[str]) -> list[str]:
    """Number the subjects as they appear in the first column and then in the second. Return their names.

    Seeded intervals depend on the numbers, which the reader gives in an order that depends on its blocks.
    """
    import pyarrow as pa

    order = pa.chunked_array([block[column] for column in (1, 2) for block in blocks]).unique().to_numpy()
    numbers = np.zeros(len(names), np.int32)
    numbers[order] = np.arange(len(order))
    for block in blocks:
        block[1:] = map(numbers.take, block[1:])
    return [names[number] for number in order]


def read_score_table(path: Path) -> Scores:
    """Read a file of both classes: a table with a header, or one of bob's score files."""
    decimals = Decimals()
    reader = ScoreReader(path, table_form, decimals)
    blocks = list(reader)
    decimals.require_unambiguous()
    if not blocks:
        raise EarsweepError(f"{path}: holds no scores. Write one line for each comparison.")
    names = _renumber(blocks, [*reader.subjects]) if reader.subjects else []
    values, *classes = map(np.concatenate, zip(*blocks, strict=True))
    del blocks
    if len(classes) == 1:
        return _usable(values, classes[0] == 1, None, [str(path)] * 2)
    probes, references = (np.bincount(column, minlength=len(names)) > 0 for column in classes)
    only = [*compress(names, references & ~probes)], [*compress(names, probes & ~references)]
    require_same_spelling(f"{path}: its references", only[0], "its probes", only[1])
    return _usable(values, classes[0] == classes[1], np.stack(classes).T, [str(path)] * 2)
