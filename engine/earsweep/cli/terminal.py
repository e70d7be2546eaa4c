"""Prints progress and warnings to standard error."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from rich import progress as bars
from rich.console import Console

from earsweep.core.progress import Advance, Progress

LOG_EVERY = 30  # seconds between lines when standard error is a file


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


class Terminal(Progress, logging.Handler):
    """Shows a job's progress bars and, inside `with`, prints what the job logs."""

    def __init__(self) -> None:
        super().__init__()
        self._console = Console(stderr=True, highlight=False, markup=False, emoji=False)

    def __enter__(self) -> Self:
        logger = logging.getLogger("earsweep")
        logger.addHandler(self)
        logger.setLevel(logging.INFO)
        return self

    def __exit__(self, *_: object) -> None:
        logging.getLogger("earsweep").removeHandler(self)

    def say(self, text: str, style: str | None = None) -> None:
        self._console.print(text, style=style, soft_wrap=True)

    def emit(self, record: logging.LogRecord) -> None:
        self.say(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else None)

    @contextmanager
    def task(self, description: str, total: float) -> Iterator[Advance]:
        columns: list[str | bars.ProgressColumn] = [*bars.Progress.get_default_columns(), "left"]
        # Stages alternate, so the speed is taken over the whole task and not its last seconds.
        with bars.Progress(
            *columns, console=self._console, disable=not self._console.is_terminal, transient=True,
            speed_estimate_period=float("inf"), refresh_per_second=2,
        ) as bar:  # fmt: skip
            task = bar.add_task(description, total=total)
            start = logged = time.monotonic()
            done = 0.0

            def advance(amount: float) -> None:
                nonlocal logged, done
                bar.advance(task, amount)
                done += amount
                now = time.monotonic()
                if bar.disable and done and now - logged > LOG_EVERY:
                    logged = now
                    left = (now - start) * max(0, total / done - 1)
                    self.say(f"{description}: {done / total:.0%}, about {duration(left)} left")

            yield advance
