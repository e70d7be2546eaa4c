"""`sweep`: the exact EER and AUC of each layer."""

import logging
from contextlib import ExitStack

from earsweep.allpairs.plan import Plan
from earsweep.core.device import use_device, used_memory
from earsweep.core.progress import Progress
from earsweep.core.timing import Stopwatch, seconds_to_start
from earsweep.data.trials import trial_list
from earsweep.evaluation.groups import within_groups
from earsweep.jobs.results import Estimate, SweepResult
from earsweep.pipeline.cluster import cluster
from earsweep.pipeline.inputs import has_templates
from earsweep.reporting.sweep_page import report_seconds, write_sweep_report
from earsweep.settings.sweeping import SweepSettings
from earsweep.sweeping.estimate import estimate_seconds
from earsweep.sweeping.resume import SweepRun
from earsweep.sweeping.runner import score_on_cluster, score_rows
from earsweep.sweeping.screen import screen
from earsweep.sweeping.spec import SweepSpec, may_resume
from earsweep.sweeping.summary import summarise

log = logging.getLogger(__name__)

ROC_BYTES = 42_000  # of a row's file, beside its trial scores


def sweep(settings: SweepSettings, progress: Progress) -> SweepResult | Estimate:
    """Measure the verification accuracy of each chosen layer, and resume where an earlier run stopped."""
    settings.require_used(has_templates(settings))
    with use_device(settings.device) as device, ExitStack() as decoding:
        watch = Stopwatch(device)
        # An earlier run may be refused, and if not, it says which images to mirror.
        decodes_at_once = not (settings.dry_run or may_resume(settings.out, settings.overwrite))
        with watch.stage("setup"):
            listed = SweepSpec.of(settings, device, decoding if decodes_at_once else None)
            run = SweepRun(listed, settings.out, settings.overwrite)
            plan = listed.plan(run.missing)  # too small a budget fails here, before --overwrite deletes
        if settings.dry_run:
            return _estimate(settings, listed, plan, watch)
        with watch.stage("decode"), decoding:
            may_rescore = settings.by or settings.screen
            finished = None if may_rescore else run.without_images(listed)
            spec = finished or listed.load(progress, run.mirrored)
        del listed  # if images were unusable, it holds a second list of pairs

        with run.claim(spec, settings.plain()):
            rows = run.missing
            if settings.screen:
                spec, rows = screen(spec, settings.keep, run, watch, progress)
            if rows != plan.rows or spec.pairs is not plan.protocol:  # after screening, or unusable images
                plan = spec.plan(rows)
            run.start(plan)
            with cluster(settings, needed=bool(rows)) as workers:
                if workers:
                    with watch.stage("workers"):
                        spec = score_on_cluster(workers, settings, spec, plan, run, progress)
                else:
                    spec = score_rows(spec, plan, run.save, watch, progress, folder=run.folder)
            with watch.stage("summary"):
                groups = summarise(
                    run.folder, run.finished, settings.by, settings.fmr, lambda: spec, progress
                )
            results = run.finish(spec, watch)
            with watch.stage("report"):
                write_sweep_report(run.folder, run.finished, groups, settings.fmr, not settings.no_pictures)
            nested = run.folder.record()["eer_nested"]
    counts = run.reused, len(spec.samples), list(spec.samples.skipped)
    more = nested, within_groups(groups), spec.inputs.training
    return SweepResult(run.folder.path, results, *counts, watch.seconds(), *more)


def _estimate(settings: SweepSettings, spec: SweepSpec, plan: Plan, watch: Stopwatch) -> Estimate:
    """Estimate the time, memory and disk space for `--dry-run`, by timing small pieces of the work."""
    if settings.screen or settings.workers or settings.scheduler:
        log.info("The estimate is for all rows and pairs in one process, without screening or workers.")
    seconds = {"start": seconds_to_start(watch), **estimate_seconds(spec, plan), "report": report_seconds()}
    return Estimate(
        images=len(spec.inputs.samples),
        layers=len(spec.inputs.layers),
        rows=len(plan.rows),
        pairs=plan.protocol.total,
        passes=plan.passes,
        split_rows=sum(step.columns is not None for step in plan.steps),
        batch=plan.batch,
        memory_budget=plan.budget,
        memory_peak=plan.peak,
        memory_pixels=spec.inputs.pixel_bytes,
        memory_total=plan.peak + spec.inputs.pixel_bytes + used_memory(watch.device),
        disk=len(plan.rows) * (4 * len(trial_list(plan.protocol).pairs) + ROC_BYTES),
        seconds=seconds | {"total": sum(seconds.values())},
    )
