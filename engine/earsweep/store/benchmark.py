"""The output folder of `bench`, and the comparison of two results."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace

from scipy.special import stdtrit

from earsweep.core.errors import EarsweepError
from earsweep.store.folder import REPORT, OutputFolder, Record
from earsweep.store.rows import BenchLine

DRIFT = 0.07  # of a machine's speed between two runs, which no spread within one can show
_ENTRIES = dict.fromkeys(("hardware", "versions", "data", "models", "stages", "scoring"), dict) | {
    "date": str
}


def noise(a: BenchLine, b: BenchLine) -> float:
    """Return the fraction by which two lines' rates may differ by chance, 19 times in 20.

    It is that of two single repeats. A drifting speed affects all repeats of a run alike, so their median
    is not taken to be any more certain.
    """
    student = float(stdtrit(a.repeats + b.repeats - 2, 0.975))
    return math.hypot(DRIFT, student * (a.spread or 0), student * (b.spread or 0))


def is_beyond_noise(a: BenchLine, b: BenchLine) -> bool:
    slower, faster = sorted(line.images_per_second or 0 for line in (a, b))
    return faster > slower * (1 + noise(a, b))


def compared(lines: Sequence[BenchLine], earlier: Sequence[BenchLine]) -> list[BenchLine]:
    """Give each line its ratio to the earlier line of the same settings, where both have a rate."""
    known = {line.settings: line for line in earlier}

    def against(line: BenchLine, other: BenchLine | None) -> BenchLine:
        if not (other and other.images_per_second and line.images_per_second):
            return line
        ratio = line.images_per_second / other.images_per_second
        return replace(line, ratio=ratio, noise=noise(line, other), beyond_noise=is_beyond_noise(line, other))

    return [against(line, known.get(line.settings)) for line in lines]


class BenchFolder(OutputFolder):
    """The output of `bench`. Its record holds all that `bench.csv` and the report show."""

    format = "earsweep benchmark"
    contents = ("bench.csv", *REPORT)

    def require_free(self, overwrite: bool) -> None:
        """Raise if the folder holds a finished result: other timings would replace it unseen."""
        if self.resumed_record({}, overwrite).get("complete"):
            remedy = "Choose another --out, or add --overwrite to replace it."
            raise EarsweepError(f"{self.path}: holds a finished benchmark. {remedy}")

    def save(self, lines: Sequence[BenchLine], record: Record) -> None:
        self.save_lines("bench", BenchLine, lines)
        self.update(**record, lines=[*map(asdict, lines)], complete=True)

    def result(self) -> tuple[list[BenchLine], Record]:
        """Return the lines and the record. Raise unless the folder holds a finished benchmark."""
        record = self.find_record() or {}
        with suppress(KeyError, TypeError, ValueError):
            lines = [BenchLine(**line) for line in record["lines"]]
            ran = (line for line in lines if line.images_per_second is not None)
            if all(isinstance(record[key], kind) for key, kind in _ENTRIES.items()) and all(
                map(_is_sound, ran)
            ):
                return lines, record
        remedy = "Give the folder that `bench --out` wrote."
        raise EarsweepError(f"{self.path}: holds no finished benchmark, or its run.json is damaged. {remedy}")


def _is_sound(line: BenchLine) -> bool:
    figures = line.images_per_second or 0, line.spread or 0
    return line.repeats >= 2 and all(0 <= figure < math.inf for figure in figures)
