"""Decode a sweep's images, and on a GPU run its first pass over them as they arrive.

That pass bets that every file is usable. If one is not, the pairs change, and the pass is thrown away.
"""

from earsweep.core.device import is_out_of_memory
from earsweep.core.lane import OVERLAPS
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.data.protocols import Protocol
from earsweep.imaging.pixels import Wait
from earsweep.jobs.inputs import ImageInput, Opened
from earsweep.jobs.job import Job
from earsweep.jobs.rows import Scorer
from earsweep.store.folder import Record


def decode(job: Job, protocol: Protocol, earlier: Record, watch: Stopwatch, progress: Progress) -> Scorer:
    """`protocol` is over all samples, and `earlier` the record of the run that is resumed."""
    settings, inputs = job.settings, job.inputs
    all_rows_here = not (earlier or settings.screen or settings.workers or settings.scheduler)
    begun: list[Scorer] = []
    opened = None

    def begin(arriving: Opened, wait: Wait) -> None:
        scorer = Scorer(job, arriving, watch, protocol)
        scorer.begin(wait)
        begun.append(scorer)

    with watch.stage("decode"):
        if OVERLAPS[job.backend.device.type] and all_rows_here and isinstance(inputs, ImageInput):
            try:
                opened = inputs.open(progress, earlier, begin)
            except Exception as error:
                if not is_out_of_memory(error):  # from which a later pass knows how to recover
                    raise
                begun.clear()
        opened = opened or inputs.open(progress, earlier)
    if len(opened.samples) < len(inputs.samples):
        begun.clear()
        return Scorer(job, opened, watch)
    scorer = begun[0] if begun else Scorer(job, opened, watch, protocol)
    scorer.opened = opened
    return scorer
