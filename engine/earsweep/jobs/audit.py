"""`audit`: duplicates, wrong labels and overlap in a set, which stays as it is."""

import logging
from functools import partial

from earsweep.auditing.features import encoder_templates, layer_templates
from earsweep.auditing.findings import Findings
from earsweep.auditing.saving import save_audit
from earsweep.auditing.sets import AuditedSets, list_sets
from earsweep.core.device import provenance, use_device
from earsweep.core.progress import Progress
from earsweep.imaging.pixels import Reader
from earsweep.jobs.embed import embed
from earsweep.jobs.results import Audit
from earsweep.reporting.audit_page import write_audit_report
from earsweep.settings.evaluation import AuditSettings
from earsweep.store.measurements import AuditFolder

log = logging.getLogger(__name__)


def audit(settings: AuditSettings, progress: Progress) -> Audit:
    """Audit a set, and write the findings, a cleaned manifest and a report to the output folder."""
    folder = AuditFolder(settings.out)
    with use_device(settings.device) as device:
        reader = Reader(settings.decoder, device, settings.strict, progress, settings.bit_depth)
        listed, identity, trained = list_sets(settings, reader)
        with folder.claim(identity, settings.overwrite):
            sets = AuditedSets.read(listed, reader)
            if settings.encoder:
                templates = encoder_templates(settings, sets, partial(embed, progress=progress))
            else:
                templates = layer_templates(settings, sets.joined, device, progress)
            findings = Findings.search(sets, templates, reader)
            for notice in findings.notices:
                log.warning("%s", notice)
            sizes, curves = findings.measure(trained, device)
            save_audit(folder, findings, curves, pictures=not settings.no_pictures)

            samples, counts = sets.samples, findings.counts
            images, subjects = len(samples), len(set(samples.columns["subject"]))
            eers = {name: curves[name].eer if name in curves else None for name in sizes}
            summary = {"images": images, "subjects": subjects, "counts": counts}
            table = [{"set": key.replace("_", " "), "images": sizes[key], "eer": eers[key]} for key in sizes]
            folder.update(settings=settings.plain(), **summary, sets=table, **provenance(device))
            write_audit_report(folder)
            folder.update(complete=True)
    return Audit(folder.path, images, subjects, counts, sizes["cleaned"], eers, list(samples.skipped))
