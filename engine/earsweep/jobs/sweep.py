"""`sweep`: the exact EER and AUC of each layer."""

import logging
from pathlib import Path

import numpy as np

from earsweep.core.device import hardware, peak_memory, using
from earsweep.core.memory import format_bytes
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.core.version import versions
from earsweep.data.protocols import Protocol
from earsweep.data.trials import trial_list
from earsweep.jobs.cost import measure_rates
from earsweep.jobs.inputs import Opened
from earsweep.jobs.job import Job
from earsweep.jobs.passes import Passes
from earsweep.jobs.plan import Plan
from earsweep.jobs.results import Estimate, SweepResult
from earsweep.jobs.settings.sweeping import SweepSettings
from earsweep.reporting.sweep_page import write_sweep_report
from earsweep.store.fingerprint import fingerprint
from earsweep.store.folder import Record
from earsweep.store.run import Row, RunFolder, TrialTable

log = logging.getLogger(__name__)

ROC_BYTES = 42_000


def sweep(settings: SweepSettings, progress: Progress) -> SweepResult | Estimate:
    with using(settings.device) as device:
        watch = Stopwatch(device)
        with watch.stage("setup"):
            job = Job(settings, device)
            protocol = job.protocol(job.inputs.samples)
            for name in settings.by:
                job.inputs.samples.column(name)
            run = RunFolder(settings.out) if settings.out else None
            earlier = run.earlier(job.identity, settings.overwrite) if run else {}
        if settings.dry_run or run is None:
            finished = run.finished_rows(len(job.rows)) if run and earlier else {}
            return _estimate(job, job.affordable(protocol), finished)
        return _run(job, protocol, run, earlier, watch, progress)


def _run(
    job: Job, protocol: Protocol, run: RunFolder, earlier: Record, watch: Stopwatch, progress: Progress
) -> SweepResult:
    everything = range(len(job.rows))
    job.plan(
        job.items(everything), job.affordable(protocol)
    )  # too small a budget shows before --overwrite clears
    with watch.stage("decode"):
        opened = job.inputs.open(progress, earlier)
    samples = opened.samples
    if len(samples) < len(job.inputs.samples):
        protocol = job.protocol(samples)
    trials, pairs = trial_list(protocol), job.affordable(protocol)
    if pairs is not protocol:
        log.warning("SIFT is slow, so it scores only the trial list of %s pairs.", f"{len(trials.pairs):,}")
    identity = job.identity | {
        "pairs_fingerprint": fingerprint([list(samples.paths), protocol.fingerprint()])
    }

    with run.claim(identity, job.settings.overwrite):
        finished = run.finished_rows(len(job.rows))
        reused, items = len(finished), job.items(everything - finished.keys())
        plan, rates = job.plan(items, pairs), job.rates(pairs)
        _announce(plan, reused)
        run.update(
            **_description(job, opened, protocol, plan),
            rows_reused=reused,
            complete=False,
            working_directory=run.relative(Path()),
        )
        run.save_list("skipped", samples.skipped)
        run.save_list("fallbacks", opened.fallbacks)
        columns = {
            name: np.array(cells) for name, cells in {**samples.columns, "person": samples.persons}.items()
        }
        run.save_trials(TrialTable(trials.pairs, trials.genuine, columns))

        work = rates.seconds(plan, pairs.count(True) + pairs.count(False))
        with progress.task("Sweeping", sum(work.values())) as advance:
            for scored in Passes(plan, pairs, trials, opened.source, job.backend, watch, rates, advance):
                with watch.stage("write"):
                    for number in items[scored.item]:
                        finished[number], scores = job.row(number, scored, pairs, exact=pairs is protocol)
                        run.save_row(number, finished[number], scores)

        run.save_results([finished[number] for number in everything])
        run.update(complete=True, timings=watch.seconds(), peak_memory=peak_memory(job.backend.device))
        with watch.stage("report"):
            write_sweep_report(run, finished, job.settings.by, not job.settings.no_pictures)
    rows = [finished[number] for number in everything]
    return SweepResult(run.path, rows, reused, len(samples), list(samples.skipped), watch.seconds())


def _announce(plan: Plan, reused: int) -> None:
    if reused:
        log.info("Resuming: %d finished rows are reused.", reused)
    if plan.peak > plan.budget:
        log.warning("What cannot be split crowds the budget: expect %s.", format_bytes(plan.peak))
    if (passes := sum(step.passes for step in plan.steps)) > 1:
        log.info("%s of memory holds the layers in %d passes.", format_bytes(plan.budget), passes)


def _description(job: Job, opened: Opened, protocol: Protocol, plan: Plan) -> Record:
    given = job.settings.plain()
    resolved = {
        name: job.identity[name] for name in given.keys() & job.identity.keys() - {"protocol", "layers"}
    }
    device, samples = job.backend.device, opened.samples
    return {
        "settings": given | resolved | {"memory": job.budget},
        "versions": versions(),
        "backends": {"device": str(device), "decoder": opened.decoder, **job.backend.names()},
        "hardware": hardware(device),
        "images": len(samples),
        "subjects": len(set(samples.columns["subject"])),
        "genuine": protocol.count(True),
        "impostor": protocol.count(False),
        "skipped": samples.skipped,
        "fallbacks": len(opened.fallbacks),
        "mirrored": opened.mirrored,
        "rows": len(job.rows),
        "passes": sum(step.passes for step in plan.steps),
    }


def _estimate(job: Job, protocol: Protocol, finished: dict[int, Row]) -> Estimate:
    items = job.items(range(len(job.rows)) - finished.keys())
    plan = job.plan(items, protocol)
    opened, preparing = job.inputs.sample(256)
    batch = min(plan.batch, len(opened.samples))
    rates = measure_rates(job.rates(protocol), opened.source, job.inputs.layers, batch, protocol, job.backend)
    pairs = protocol.count(True) + protocol.count(False)
    seconds = {**preparing, **rates.seconds(plan, pairs)}
    rows = len(job.rows) - len(finished)
    return Estimate(
        images=len(job.inputs.samples),
        layers=len(job.inputs.layers),
        rows=rows,
        pairs=pairs,
        passes=sum(step.passes for step in plan.steps),
        split_rows=sum(step.columns is not None for step in plan.steps),
        batch=plan.batch,
        memory_budget=plan.budget,
        memory_peak=plan.peak,
        memory_pixels=job.inputs.pixel_bytes,
        disk=rows * (4 * len(trial_list(protocol).pairs) + ROC_BYTES),
        seconds=seconds | {"total": sum(seconds.values())},
    )
