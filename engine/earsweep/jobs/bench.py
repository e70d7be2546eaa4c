"""`bench`: the speed of `embed` over a grid of settings, and that of a sweep's stages."""

import tempfile
from contextlib import nullcontext
from pathlib import Path

from earsweep.core import tuning
from earsweep.core.device import hardware, peak_memory, use_device
from earsweep.core.progress import Progress
from earsweep.core.version import versions
from earsweep.data.synthetic import write_ears
from earsweep.diagnostics.grid import combinations, measure_grid
from earsweep.diagnostics.record import bench_record
from earsweep.diagnostics.speed import SweepStages
from earsweep.diagnostics.workload import Images, load_workloads
from earsweep.jobs.results import Benchmark
from earsweep.pipeline.preprocess import warn_of_problems
from earsweep.reporting.bench_answer import bench_answer, bench_notices
from earsweep.reporting.bench_page import write_bench_report
from earsweep.settings.sweeping import BenchSettings
from earsweep.store.benchmark import BenchFolder, compared
from earsweep.store.rows import Skipped


def bench(settings: BenchSettings, progress: Progress) -> Benchmark:
    """Time `embed` under each combination of the settings, then a sweep's stages, and say what to use."""
    earlier, earlier_record = BenchFolder(settings.against).result() if settings.against else ([], None)
    if folder := settings.out and BenchFolder(settings.out):
        folder.require_free(settings.overwrite)
    with use_device(settings.device) as device, tempfile.TemporaryDirectory() as scratch:
        data = settings.data or write_ears(Path(scratch, "ears"), tuning.BENCH_SCALE(device)[0] // 8, 8)
        images = Images(data)
        workloads = load_workloads(settings, data, Path(scratch))
        stages = SweepStages(settings, workloads[0], device)
        grid = list(combinations(settings, workloads, images, device))
        with folder.claim({}, settings.overwrite) if folder else nullcontext():
            lines = compared(measure_grid(grid, settings.repeats, progress), earlier)
            measured = stages.measure(images, lines, progress)
            record = bench_record(settings, workloads, images, measured, earlier_record, device)
            if folder:
                folder.save(lines, record)
                write_bench_report(folder)
        warn_of_problems([Skipped(*each) for each in images.skipped.items()], ())
        return Benchmark(
            hardware=hardware(device),
            versions=versions(),
            backends=measured.backends,
            settings=measured.settings | {"data": str(settings.data or "synthetic ears")},
            images_per_second=measured.images_per_second,
            **measured.scoring,
            peak_memory=peak_memory(device),
            lines=lines,
            answer=bench_answer(lines, record),
            notices=bench_notices(lines, record),
            out=settings.out,
        )
