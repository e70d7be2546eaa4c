"""What `embed` has finished: the parts that it saves as it goes, and the file of an earlier command."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.store.atomic import read_arrays, write_arrays
from earsweep.store.fingerprint import fingerprint
from earsweep.store.folder import OutputFolder
from earsweep.store.shards import shard_files, shard_record
from earsweep.store.templates import DTYPES, TemplateFile, read_templates

LOW_QUALITY = "low quality"  # the problem of a row whose template was left out of an earlier file


class Part(NamedTuple):
    """The results for some images, usable or not, as arrays of one row each. Text is "" for none."""

    paths: np.ndarray
    digests: np.ndarray  # of the files
    inputs: np.ndarray  # digests of all else that the pixels depend on, such as a mask
    templates: np.ndarray  # [N, D] as stored, and zero where there is a problem
    quality: np.ndarray
    problems: np.ndarray  # why an image has no template
    fallbacks: np.ndarray
    uncertain: np.ndarray  # bool, of the side
    precisions: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence["Part"]) -> "Part":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


Load = Callable[[], Part]


class UnfinishedFolder(OutputFolder):
    """The finished parts of a template file, in a hidden folder beside it."""

    format = "earsweep unfinished templates"
    version = 2
    contents = ("parts",)

    def save(self, part: Part) -> Load:
        """Save a part, and return a function that reads it again."""
        file = self.path / "parts" / f"{fingerprint([part.paths, part.digests, part.inputs])}.npz"
        columns = [(name, each.dtype, each.shape[1:]) for name, each in part._asdict().items()]
        write_arrays(file, rows=np.rec.fromarrays(part, columns))  # each array of a `.npz` costs Python time
        return partial(_read_part, file)

    def parts(self) -> Iterator[tuple[Part, Load]]:
        """Yield each saved part that passes its checksum."""
        for file in sorted(self.path.glob("parts/*.npz")):
            part = None
            with suppress(Exception):
                part = _read_part(file)
            if part:
                yield part, partial(_read_part, file)


def _read_part(file: Path) -> Part:
    rows = read_arrays(file)["rows"]
    return Part(*(rows[name] for name in Part._fields))


def _migrated(about: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in what the `about` of an older file lacks. A `dtype` of None says that nobody chose one."""
    return {"dtype": None, "precision": "fp32", "fallbacks": []} | dict(about)


class EarlierFile:
    """The finished output of an earlier `embed`. Of a folder of shards, one is read at a time."""

    def __init__(self, path: Path) -> None:
        record = shard_record(path)
        self.files = shard_files(path) if record else [path]
        self.shard_rows: int | None = record["shard_rows"] if record else None
        self._first = first = read_templates(self.files[0])
        self.about = _migrated(record["about"] if record else first.about)
        if not first.is_from_embed or "skipped" not in self.about or first.other_keys:
            cause = "is a gallery, or holds what another program wrote, which --update would lose"
            raise EarsweepError(f"{path}: {cause}. Choose another --out.")
        self.encoder = first.encoder
        stored = next(name for name, dtype in DTYPES.items() if dtype == first.templates.dtype)
        self.dtype: str = self.about["dtype"] or stored  # a `.mat` file holds fp16 as fp32
        self._fallbacks = dict(self.about["fallbacks"])
        self._uncertain = set(self.about.get("uncertain_side", ()))

    def read(self, file: Path) -> TemplateFile:
        return self._first if file == self.files[0] else read_templates(file)

    def _part(self, paths: Sequence[str], problem: str, **columns: Any) -> Part:
        count = len(paths)
        return Part(
            paths=np.array(paths, str),
            problems=np.full(count, problem),
            fallbacks=np.array([self._fallbacks.get(path, "") for path in paths], str),
            uncertain=np.array([path in self._uncertain for path in paths], bool),
            precisions=np.full(count, self.about["precision"]),
            **{name: np.asarray(cells) for name, cells in columns.items()},
        )

    def as_part(self, file: TemplateFile) -> Part:
        columns = {name: file.column(name) for name in ("digests", "quality")}
        inputs = file.about.get("inputs", [""] * len(file.paths))
        templates = file.templates.astype(DTYPES[self.dtype], copy=False)
        return self._part(file.paths, "", inputs=inputs, templates=templates, **columns)

    def load(self, file: Path) -> Part:
        return self.as_part(self.read(file))

    def low_quality(self) -> Part | None:
        """Return the images that `--min-quality` left out, so that they need not be embedded again."""
        if not (entries := self.about.get("low_quality")):
            return None
        paths, digests, inputs, quality = zip(*entries, strict=True)
        columns = {"digests": digests, "inputs": inputs, "quality": np.array(quality, np.float32)}
        return self._part(paths, LOW_QUALITY, templates=np.empty((len(paths), 0)), **columns)
