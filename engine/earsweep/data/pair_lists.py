"""Read lists of pairs: our own CSV, and the forms of VoxCeleb, UERC, UFPR-Periocular and LFW."""

import logging
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np

from earsweep.core.errors import EarsweepError, suggest
from earsweep.core.paths import is_absolute, shared_folder
from earsweep.data.csv_reader import Header
from earsweep.data.labels import class_of
from earsweep.data.samples import Samples
from earsweep.data.suffixes import is_image
from earsweep.data.table import (
    SEPARATORS,
    as_list,
    clean_path,
    find_header,
    first_lines,
    is_comment,
    read_batches,
    split_line,
)

log = logging.getLogger(__name__)

NAMED = ("all-pairs", "first-second")  # the protocols that are no files
UERC_2023 = "uerc2023"  # which compares images with subjects, and so has no pairs

_PATHS = ("path_a", "path_b")
_LFW = ("name", "number", "third", "fourth")  # `name 1 2` is genuine, and `name 1 other 2` is not
_LABEL_COLUMNS = ("genuine", "label", "same", "is_same", "issame", "target", "match")
_UNLABELLED = -1
_LEFT_OUT = -1  # the row of an image that was skipped or filtered out
_FILE_NAME = re.compile(r".+\.[a-z]\w{1,4}(#\w+)?", re.IGNORECASE)
_BARE_PATH = re.compile(r"[^\s/]+(/[^\s/]+)+")
# Which cells of a line are paths -> the columns' names.
_FORMS = {
    (True, True): _PATHS,
    (False, True, True): ("genuine", *_PATHS),
    (True, True, False): (*_PATHS, "genuine"),
}
_WRITE_PAIR = (
    "Write two paths a line, with or without a 1 or 0 before or after them, or add the header path_a,path_b."
)
_WRITE_LABEL = "Write 1 for genuine and 0 for impostor."
_SUGGESTED_FROM = 50_000  # paths; finding the nearest among more takes too long


@dataclass(frozen=True)
class _Batch:
    """Some lines of a list, without those whose image was skipped or filtered out."""

    file: Path
    lines: np.ndarray  # [K]
    pairs: np.ndarray  # [K, 2] samples
    labels: np.ndarray  # [K] 1 for genuine, 0 for impostor, or _UNLABELLED
    dropped: int

    def contradiction(self, samples: Samples) -> tuple[str, int, int, bool] | None:
        """Return the place, the samples and the label of the first pair that the subjects contradict."""
        same = samples.subjects[self.pairs[:, 0]] == samples.subjects[self.pairs[:, 1]]
        for row in np.flatnonzero((self.labels != _UNLABELLED) & (self.labels != same))[:1]:
            a, b = self.pairs[row]
            return f"{self.file}, line {self.lines[row]}", a, b, not same[row]
        return None


def list_files(protocol: str) -> list[Path]:
    """Return the files of a pair list: one, or the .txt files of a folder, as UFPR-Periocular has a fold."""
    path = Path(protocol).expanduser()
    if protocol in NAMED or not protocol or not path.exists():
        return []
    return sorted(path.glob("[!.]*.txt")) if path.is_dir() else [path]


def _is_path(cell: str) -> bool:
    return bool(_FILE_NAME.fullmatch(cell) or _BARE_PATH.fullmatch(cell))


def _names_image(line: str) -> bool:
    return any(map(is_image, re.split(r"[\s,;|\"]", line)))


def _column_names(cells: list[str]) -> tuple[str, ...] | None:
    """Name the cells of a line that lists a pair, or return None."""
    paths = tuple(map(_is_path, cells))
    numbers = tuple(cell.isdecimal() for cell in cells)
    if not any(paths) and numbers in ((False, True, True), (False, True, False, True)):
        return _LFW
    return _FORMS.get(paths)


def _header(file: Path) -> Header:
    """Find the header, or else the first pair. A column of labels is named `genuine` in the result."""
    lines = first_lines(file)
    if header := find_header(file, _PATHS):
        below = next((line for line in lines[header.line :] if line.strip(header.separator + " ")), "")
        first = dict(zip(header.names, split_line(below, header.separator), strict=False))
        labels = (name for name in _LABEL_COLUMNS if class_of(first.get(name, "")) is not None)
        label = "genuine" if "genuine" in header.names else next(labels, "genuine")
        return header._replace(names=["genuine" if name == label else name for name in header.names])
    # Then a line such as `Fold 1 2026` is a title, and not in LFW's form.
    names_images = any(_names_image(line) for line in lines if not is_comment(line))
    for above, line in enumerate(lines):
        if is_comment(line):
            continue
        for separator in SEPARATORS + " ":
            cells = split_line(line.rstrip(separator + " "), separator)
            if (names := _column_names(cells)) and (names != _LFW or not names_images):
                return Header(above, separator, names)
        if _names_image(line):  # a pair that cannot be read must not pass for a title
            raise EarsweepError(f"{file}, line {above + 1}: is no pair. {_WRITE_PAIR}")
    raise EarsweepError(f"{file}: lists no pair. {_WRITE_PAIR}")


def _sample_finder(samples: Samples, by_stem: bool) -> Callable[[str], int | None]:
    """Return a function that gives a listed path's row, _LEFT_OUT, or None if there is no such sample."""
    rows = dict.fromkeys((*samples.filtered, *(skipped.path for skipped in samples.skipped)), _LEFT_OUT)
    rows |= {path: row for row, path in enumerate(samples.paths)}
    if by_stem:
        stems = [posixpath.splitext(posixpath.basename(path))[0] for path in rows]
        counts = Counter(stems)
        return {stem: row for stem, row in zip(stems, rows.values(), strict=True) if counts[stem] == 1}.get
    # Published lists start below the folder that only wraps the set.
    wrapper = shared_folder(samples.paths).rpartition("/")[0].split("/")
    starts = ["", *("/".join(wrapper[:depth]) + "/" for depth in range(1, len(wrapper) + 1))]
    roots: list[str] = []

    @cache
    def find(cell: str) -> int | None:
        path = clean_path(cell)
        found = next((rows[start + path] for start in starts if start + path in rows), None)
        if found is None and samples.layout == "templates" and is_absolute(path):  # `embed` cuts the root off
            cuts = (path[: index + 1] for index, letter in enumerate(path) if letter == "/")
            roots[:] = roots or [root for root in cuts if path.removeprefix(root) in rows][:1]
            return rows.get(path.removeprefix(roots[0])) if roots else None
        return found

    return find


def _from_lfw(file: Path, lines: np.ndarray, cells: dict[str, list[str]]) -> dict[str, list[str]]:
    """Turn LFW's names and image numbers into labelled pairs of file stems."""
    pairs = []
    for line, name, number, third, fourth in zip(lines, *cells.values(), strict=True):
        other, other_number = (third, fourth) if fourth else (name, third)
        if not (number.isdecimal() and other_number.isdecimal()):
            raise EarsweepError(f"{file}, line {line}: write `name 1 2` or `name 1 other 2`, as LFW does.")
        pairs.append((f"{name}_{int(number):04}", f"{other}_{int(other_number):04}", "0" if fourth else "1"))
    return dict(zip((*_PATHS, "genuine"), map(list, zip(*pairs, strict=True)), strict=True))


def _batches(protocol: str, samples: Samples) -> Iterator[_Batch]:
    finder = cache(lambda by_stem: _sample_finder(samples, by_stem))
    for file in list_files(protocol):
        header = _header(file)
        is_lfw = header.names == _LFW
        find = finder(is_lfw)
        for lines, columns in read_batches(file, header, _LFW[:3] if is_lfw else _PATHS):
            cells = {name: as_list(column) for name, column in columns.items()}
            cells = _from_lfw(file, lines, cells) if is_lfw else cells
            pairs = np.array([list(map(find, cells[name])) for name in _PATHS], float).T  # None becomes NaN
            for row, end in np.argwhere(np.isnan(pairs))[:1]:
                path = clean_path(cells[_PATHS[end]][row])
                cause = f"{file}, line {lines[row]}: {path} is not a sample of {samples.source}"
                nearest = suggest(path, islice(samples.paths, _SUGGESTED_FROM))
                raise EarsweepError(f"{cause}. Write paths as DATA has them.{nearest}")
            kept = (pairs != _LEFT_OUT).all(1)
            for row in np.flatnonzero(kept & (pairs[:, 0] == pairs[:, 1]))[:1]:
                cause = f"pairs {cells['path_a'][row]} with itself"
                raise EarsweepError(f"{file}, line {lines[row]}: {cause}. Remove the line.")
            labels = _read_labels(file, lines, cells.get("genuine", [""] * len(lines)))
            yield _Batch(file, lines[kept], pairs[kept].astype(np.int64), labels[kept], int((~kept).sum()))


def _read_labels(file: Path, lines: np.ndarray, cells: list[str]) -> np.ndarray:
    values = {"": _UNLABELLED}
    for cell in filter(None, dict.fromkeys(cells)):
        if (genuine := class_of(cell)) is None:
            line = lines[cells.index(cell)]
            raise EarsweepError(f"{file}, line {line}: `{cell}` is no label. {_WRITE_LABEL}")
        values[cell] = genuine
    return np.array(list(map(values.get, cells)), np.int8)


def read_pairs(protocol: str, samples: Samples) -> np.ndarray:
    """Return the [K, 2] samples of a list's pairs. A label that the subjects contradict is an error."""
    found = [np.empty((0, 2), np.int64)]
    dropped = 0
    for batch in _batches(protocol, samples):
        if wrong := batch.contradiction(samples):
            place, a, b, genuine = wrong
            subjects = " and ".join(dict.fromkeys(f"`{samples.columns['subject'][row]}`" for row in (a, b)))
            kind = "a genuine" if genuine else "an impostor"
            raise EarsweepError(
                f"{place}: calls {samples.paths[a]} and {samples.paths[b]} {kind} pair, but {samples.source} "
                f"has them as {subjects}. Correct one of the two. To go by the list alone, give DATA as a "
                "manifest without `subject`."
            )
        found.append(batch.pairs)
        dropped += batch.dropped
    pairs = np.concatenate(found)
    if dropped:
        log.warning(
            "%s: %d pairs are dropped, because an image was skipped or filtered out.", protocol, dropped
        )
    codes = np.sort(pairs.min(1) * len(samples) + pairs.max(1))
    if repeats := int((codes[1:] == codes[:-1]).sum()):
        log.warning("%s: %d lines repeat an earlier pair. Each line counts.", protocol, repeats)
    return pairs


def has_labels(protocol: str) -> bool:
    """Return whether the protocol is a list that says which of its pairs are genuine."""
    headers = [_header(file).names for file in list_files(protocol)]
    return bool(headers) and all("genuine" in names or names == _LFW for names in headers)


def components(count: int, edges: np.ndarray) -> np.ndarray:
    """Return, for each of `count` nodes, the lowest node that [K, 2] edges connect it to."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(edges), bool), tuple(edges.T)), shape=(count, count))
    labels = csgraph.connected_components(graph, directed=False)[1]
    return np.unique(labels, return_index=True)[1][labels]


def with_listed_subjects(samples: Samples, protocol: str) -> Samples:
    """Give samples that have no subjects those that a labelled list implies. Others are left as they are.

    Images that genuine pairs connect are one subject, which is named after the first of them.
    """
    if samples.has_subjects or not has_labels(protocol):
        return samples
    batches = list(_batches(protocol, samples))
    genuine = [np.empty((0, 2), np.int64)]
    for batch in batches:
        for line in batch.lines[batch.labels == _UNLABELLED][:1]:
            cause = f"has no label, and {samples.source} has no subjects"
            raise EarsweepError(f"{batch.file}, line {line}: {cause}. {_WRITE_LABEL}")
        genuine.append(batch.pairs[batch.labels == 1])
    subjects = [samples.paths[row] for row in components(len(samples), np.concatenate(genuine)).tolist()]
    labelled = replace(samples, columns={**samples.columns, "subject": subjects})
    for batch in batches:
        if wrong := batch.contradiction(labelled):
            place, a, b, _ = wrong
            cause = f"calls {samples.paths[a]} and {samples.paths[b]} an impostor pair"
            raise EarsweepError(f"{place}: {cause}, but genuine pairs connect them. Correct the wrong label.")
    log.warning(
        "%s has no subjects, so the labels of %s are used. Images that no genuine pairs connect count as "
        "different people, which can make intervals too narrow.",
        samples.source,
        protocol,
    )
    return labelled
