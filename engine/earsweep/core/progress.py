"""Progress reporting. The command line draws bars; the base class is silent."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[float], None]


def ignore(amount: float) -> None:
    """Discard a progress update. This is the default `Advance`."""


class Progress:
    """Override `task` to follow a job from Python."""

    @contextmanager
    def task(self, description: str, total: float) -> Iterator[Advance]:
        """Yield a function that the job calls with each amount of work that it finishes."""
        yield ignore
