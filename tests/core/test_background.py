import threading
from itertools import count

import pytest
import torch

from earsweep.core.background import in_background

pytestmark = pytest.mark.quick

CPU = torch.device("cpu")
PATIENCE = 60  # seconds, after which a test fails in place of hanging


def test_the_generator_runs_before_anyone_asks_and_its_error_follows_its_items():
    reached = threading.Event()

    def items():
        yield from (0, None, ())
        reached.set()
        raise KeyError("late")

    with in_background(items(), CPU) as found:
        assert reached.wait(PATIENCE)
        assert [next(found) for _ in range(3)] == [0, None, ()]
        with pytest.raises(KeyError, match="late"):
            next(found)


def test_an_interrupt_closes_the_generator_and_ends_the_thread():
    threads = []

    def endless():
        try:
            yield from count()
        finally:
            threads.append(threading.current_thread())

    with pytest.raises(KeyboardInterrupt), in_background(endless(), CPU) as found:
        next(found)
        raise KeyboardInterrupt
    assert [thread.is_alive() for thread in threads] == [False]


@pytest.mark.gpu
def test_the_thread_works_in_the_callers_stream():
    device = torch.device("cuda:0")
    streams = (torch.cuda.current_stream(device) for _ in range(1))
    with torch.cuda.stream(own := torch.cuda.Stream(device)), in_background(streams, device) as found:
        assert list(found) == [own]
