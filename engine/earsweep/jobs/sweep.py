"""`sweep`: the exact EER and AUC of each layer."""

import logging
from pathlib import Path

import numpy as np

from earsweep.core.device import hardware, peak_memory, use_device
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch
from earsweep.core.version import versions
from earsweep.data.protocols import AllPairs, Protocol
from earsweep.jobs.results import Estimate, SweepResult
from earsweep.pipeline.cluster import cluster
from earsweep.pipeline.inputs import LoadedInput
from earsweep.reporting.sweep_page import write_sweep_report
from earsweep.settings.sweeping import SweepSettings
from earsweep.store.fingerprint import fingerprint
from earsweep.store.folder import Record
from earsweep.store.run import Row, RowScores, RunFolder, TrialTable
from earsweep.sweeping.cost import seconds_to_start
from earsweep.sweeping.estimate import estimate
from earsweep.sweeping.runner import Scorer, announce, score_on
from earsweep.sweeping.screen import race
from earsweep.sweeping.spec import SweepSpec

log = logging.getLogger(__name__)


def sweep(settings: SweepSettings, progress: Progress) -> SweepResult | Estimate:
    with use_device(settings.device) as device:
        watch = Stopwatch(device)
        with watch.stage("setup"):
            job = SweepSpec(settings, device)
            protocol = job.protocol(job.inputs.samples)
            if settings.screen and not isinstance(protocol, AllPairs):
                raise EarsweepError(
                    "--screen samples all pairs, and a list is quick without it. Leave it out."
                )
            for name in settings.by:
                job.inputs.samples.column(name)
            run = RunFolder(settings.out) if settings.out else None
            earlier = run.earlier(job.identity, settings.overwrite) if run else {}
        if settings.dry_run or run is None:
            finished = run.finished_rows(len(job.rows)) if run and earlier else {}
            return estimate(job, job.affordable(protocol), finished, seconds_to_start(watch))
        return _run(job, protocol, run, earlier, watch, progress)


def _run(
    job: SweepSpec, protocol: Protocol, run: RunFolder, earlier: Record, watch: Stopwatch, progress: Progress
) -> SweepResult:
    settings, everything = job.settings, range(len(job.rows))
    # Too small a budget shows now, before --overwrite clears anything.
    job.plan(job.items(everything), job.affordable(protocol))
    with watch.stage("decode"):
        loaded = job.inputs.open(progress, earlier)
    samples = loaded.samples
    scorer = Scorer(job, loaded, watch, protocol if len(samples) == len(job.inputs.samples) else None)
    protocol, trials = scorer.protocol, scorer.trials
    if scorer.pairs is not protocol:
        log.warning("SIFT is slow, so it scores only the trial list of %s pairs.", f"{len(trials.pairs):,}")
    identity = job.identity | {
        "pairs_fingerprint": fingerprint([list(samples.paths), protocol.fingerprint()])
    }

    with run.claim(identity, settings.overwrite):
        finished = run.finished_rows(len(job.rows))
        if reused := len(finished):
            log.info("Resuming: %d finished rows are reused.", reused)
        run.update(
            **_description(job, loaded, protocol),
            rows_reused=reused,
            complete=False,
            working_directory=run.relative(Path()),
        )
        run.save_list("skipped", samples.skipped)
        run.save_list("fallbacks", loaded.fallbacks)
        columns = {
            name: np.array(cells) for name, cells in {**samples.columns, "person": samples.persons}.items()
        }
        run.save_trials(TrialTable(trials.pairs, trials.genuine, columns))

        def keep(number: int, row: Row, scores: RowScores) -> None:
            run.save_row(number, row, scores)
            finished[number] = row

        todo = everything - finished.keys()
        if settings.screen and todo:
            if todo - set(finalists := run.record().get("finalists", ())):
                run.update(finalists=(finalists := race(scorer, finished, keep, progress)))
            todo = {number for number in finalists if number not in finished or not finished[number].exact}
        announce(plan := scorer.plan(todo))
        run.update(passes=plan.passes)
        with cluster(settings, needed=bool(todo)) as workers:
            if workers:
                score_on(workers, scorer, todo, keep, progress)
            else:
                with progress.task("Sweeping", scorer.work(todo)) as advance:
                    scorer.score(todo, keep, advance)

        rows = [finished[number] for number in everything]
        run.save_results(rows)
        run.update(backends=_backends(job, loaded))
        run.update(complete=True, timings=watch.seconds(), peak_memory=peak_memory(job.backend.device))
        with watch.stage("report"):
            write_sweep_report(run, finished, settings.by, not settings.no_pictures)
    return SweepResult(run.path, rows, reused, len(samples), list(samples.skipped), watch.seconds())


def _backends(job: SweepSpec, loaded: LoadedInput) -> dict[str, str]:
    return {"device": str(job.backend.device), "decoder": loaded.decoder, **job.backend.names()}


def _description(job: SweepSpec, loaded: LoadedInput, protocol: Protocol) -> Record:
    given = job.settings.plain()
    resolved = {
        name: job.identity[name] for name in given.keys() & job.identity.keys() - {"protocol", "layers"}
    }
    samples = loaded.samples
    return {
        "settings": given | resolved | {"memory": job.budget},
        "versions": versions(),
        "backends": _backends(job, loaded),
        "hardware": hardware(job.backend.device),
        "images": len(samples),
        "subjects": len(set(samples.columns["subject"])),
        "genuine": protocol.count(True),
        "impostor": protocol.count(False),
        "skipped": samples.skipped,
        "fallbacks": len(loaded.fallbacks),
        "mirrored": loaded.mirrored,
        "rows": len(job.rows),
    }
