"""The time that each stage of `embed`'s stream takes, and which of them limits the rate."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from earsweep.alignment.base import Aligned
from earsweep.core.timing import timed

T = TypeVar("T")

STAGES = ("read", "decode", "network", "write")


def bottleneck(seconds: Mapping[str, float]) -> str:
    """Name the busiest stage. Reading and decoding share the readers, so they first count as one."""
    if seconds["read"] + seconds["decode"] > max(seconds["network"], seconds["write"]):
        return max("read", "decode", key=seconds.__getitem__)
    return max("network", "write", key=seconds.__getitem__)


class StageClock:
    """Adds up how long each stage is busy, by the host's clock, so that nothing waits for the device.

    The stages run at once, so their sum may exceed the job's time. `network` is the time that the loop spends
    aligning, launching and waiting for the device.
    """

    def __init__(self) -> None:
        self._seconds: dict[str, float] = defaultdict(float)

    def seconds(self) -> dict[str, float]:
        return {stage: max(0.0, self._seconds[stage]) for stage in STAGES}

    def before_network(self, batches: Iterable[Aligned]) -> Iterator[Aligned]:
        """Pass batches on, and note their times. The wait for the first also holds the decoder's start."""
        for number, (aligned, took) in enumerate(timed(batches)):
            seconds = aligned.batch.seconds
            self._seconds["read"] += seconds.read
            self._seconds["decode"] += seconds.decode
            self._seconds["network"] -= seconds.waited if number else took
            yield aligned

    def after_network(self, results: Iterable[T]) -> Iterator[T]:
        """Pass on the results of a network that takes its batches from `before_network`."""
        for result, took in timed(results):
            self._seconds["network"] += took
            yield result
