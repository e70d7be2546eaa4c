"""Keep the settings of the program that calls earsweep out of its results. It imports no torch."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Generic, TypeVar

T = TypeVar("T")


class Override(Generic[T]):
    """A context that holds a process-wide setting at `wanted(value)`, for any number of threads.

    The last thread to leave puts the caller's value back.
    """

    def __init__(self, get: Callable[[], T], put: Callable[[T], object], wanted: Callable[[T], T]) -> None:
        self._get, self._put, self._wanted = get, put, wanted
        self._lock = threading.Lock()
        self._users = 0
        self._callers: list[T] = []  # the value to put back, if there is one

    def __enter__(self) -> None:
        with self._lock:
            found = self._get()
            if (wanted := self._wanted(found)) != found:
                self._callers = [found]
                self._put(wanted)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._callers and not self._users:
                self._put(self._callers.pop())


_FLOAT32 = Override(
    lambda: sys.modules["torch"].get_default_dtype(),
    lambda dtype: sys.modules["torch"].set_default_dtype(dtype),
    lambda _: sys.modules["torch"].float32,
)


@contextmanager
def caller_independent(fork_rng: bool = False) -> Iterator[None]:
    """Work under NumPy's and torch's defaults: no autocast, gradients on, and new tensors in fp32 on the CPU.

    `fork_rng` also puts torch's generator back afterwards. That undoes other threads' draws too, so it is
    only for work that draws.
    """
    import numpy as np

    with ExitStack() as stack:
        stack.enter_context(np.errstate(all="warn", under="ignore"))
        if torch := sys.modules.get("torch"):  # a caller that has not imported it has set nothing
            stack.enter_context(torch.autocast("cpu", enabled=False))
            stack.enter_context(torch.autocast("cuda", enabled=False))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(_FLOAT32)
            if torch.get_default_device().type != "cpu":  # the context slows every call to torch
                stack.enter_context(torch.device("cpu"))
            stack.enter_context(torch.random.fork_rng([], enabled=fork_rng))
        yield
