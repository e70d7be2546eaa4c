"""`audit`: duplicates, wrong labels and overlap in a set, which stays as it is."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch

from earsweep.allpairs.single_row import score_templates
from earsweep.auditing import duplicates
from earsweep.auditing.features import layer_templates
from earsweep.auditing.findings import HEADERS, Findings, joined_subjects
from earsweep.auditing.labels import find_suspects
from earsweep.auditing.people import find_same_people, to_join
from earsweep.core.device import provenance, use_device
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.data.absolute_paths import with_root
from earsweep.data.pairs import AllPairs
from earsweep.data.reading import read_data, read_samples
from earsweep.data.samples import Samples, split_eye
from earsweep.encoder.folder import EncoderFolder
from earsweep.evaluation.curve import Roc
from earsweep.imaging.pixels import ImageFacts, Reader, require_usable
from earsweep.jobs.embed import embed
from earsweep.jobs.results import Audit
from earsweep.pipeline.exclusions import people_with
from earsweep.pipeline.preprocess import warn_of_problems
from earsweep.reporting.audit_page import write_audit_report
from earsweep.reporting.pairs import file_picture
from earsweep.settings.encoding import EmbedSettings
from earsweep.settings.evaluation import AuditSettings
from earsweep.store.atomic import write_csv
from earsweep.store.fingerprint import fingerprint
from earsweep.store.summaries import AuditFolder
from earsweep.store.templates import read_templates

log = logging.getLogger(__name__)


def _survey(samples: Samples, reader: Reader) -> tuple[Samples, list[ImageFacts]]:
    """Read every image once, and leave out those that cannot be used."""
    if len({split_eye(path)[0] for path in samples.paths}) < len(samples):
        remedy = "Write each eye with `warp --align eye`, and audit those."
        raise EarsweepError(f"{samples.source}: lists two eyes of one photo. {remedy}")
    unusable: dict[int, str] = {}
    facts = reader.survey(samples, unusable)
    usable = require_usable(samples, unusable, reader.strict)
    warn_of_problems(usable.skipped, ())
    return usable, list(facts.values())


def _embedded(settings: EmbedSettings, samples: Samples, progress: Progress) -> np.ndarray:
    """Return the samples' unit templates. They stay in a file, from which the same command resumes."""
    assert settings.out
    embed(settings, progress)
    file = read_templates(settings.out)
    rows = {path: row for row, path in enumerate(with_root(file.paths, set(samples.paths)))}
    if absent := [path for path in samples.paths if path not in rows]:
        raise EarsweepError(f"{samples.source}: the encoder cannot use {absent[0]}. Audit without --encoder.")
    values = file.floats([rows[path] for path in samples.paths])
    return values / np.linalg.norm(values, axis=1, keepdims=True).clip(1e-30)


def _find(settings: AuditSettings, sets: list[Samples], facts: list[ImageFacts], reader: Reader) -> Findings:
    device, progress = reader.device, reader.progress
    samples, against = sets[0], sets[1] if len(sets) > 1 else None
    files = [file for each in sets for file in each.files]
    names = [str(row) for row in range(len(files))]
    joined = Samples(settings.data, "joined", {"path": names, "subject": names}, files)
    if settings.encoder:
        own = EmbedSettings.taken_from(settings, out=settings.out / "audit-data.npz", overwrite=False)
        templates = _embedded(own, samples, progress)
        if against:
            shared = {name: getattr(own, name) for name in ("encoder", "device", "decoder", "bit_depth")}
            other = EmbedSettings(data=Path(against.source), out=settings.out / "audit-against.npz", **shared)
            templates = np.vstack([templates, _embedded(other, against, progress)])
    else:
        templates = layer_templates(settings, joined, device, progress)
    grey = duplicates.thumbnails(joined, reader)
    subjects = joined_subjects(samples, against)
    copies = duplicates.find_copies(
        [each.digest for each in facts], grey, templates, subjects, device, progress
    )
    suspects = find_suspects(templates[: len(samples)], samples.subjects)
    persons = dict(zip(samples.columns["subject"], samples.persons, strict=True))
    people = to_join(find_same_people(templates, subjects, len(persons)), list(persons.values()))
    areas = [each.width * each.height for each in facts]
    return Findings(samples, against, templates, areas, copies, suspects, people)


def _measure(
    findings: Findings, trained: set[str], device: torch.device
) -> dict[str, tuple[int, Roc | None]]:
    """Count the images of the whole set and its cleaner forms, and measure all but the `trained` people."""
    is_new = ~np.isin(findings.samples.persons, [*trained])
    subjects = findings.samples.subjects
    forms = {
        "all": (subjects, np.ones(len(subjects), bool)),
        "without_duplicates": (subjects, findings.without_duplicates(subjects)),
        "cleaned": (findings.merged_subjects, findings.cleaned),
    }
    measured = {}
    for name, (labels, kept) in forms.items():
        pairs = AllPairs(labels, np.flatnonzero(kept & is_new))
        has_classes = pairs.count(True) and pairs.count(False)
        measured[name] = (
            int(kept.sum()),
            score_templates(findings.templates, pairs, device).roc if has_classes else None,
        )
    return measured


def audit(settings: AuditSettings, progress: Progress) -> Audit:
    """Audit a set, and write the findings, a cleaned manifest and a report to the output folder."""
    folder = AuditFolder(settings.out)
    with use_device(settings.device) as device:
        listed = [read_data(settings), *([read_samples(settings.against)] if settings.against else [])]
        identity: dict[str, Any] = {
            "images_fingerprint": fingerprint(each.fingerprint for each in listed),
            "bit_depth": settings.bit_depth,
        }
        encoder = EncoderFolder(settings.encoder).record() if settings.encoder else {}
        identity["encoder_fingerprint"] = encoder["fingerprint"] if encoder else None
        if trained := people_with(listed[0], set(encoder.get("trained_on", "").split())):
            log.warning("The encoder learned from %d of these people, so no EER includes them.", len(trained))
        reader = Reader(settings.decoder, device, settings.strict, progress, settings.bit_depth)
        for each in listed:
            reader.require_depth(each)
        with folder.claim(identity, settings.overwrite):
            sets, facts = zip(*(_survey(each, reader) for each in listed), strict=True)
            findings = _find(settings, list(sets), [each for own in facts for each in own], reader)
            for notice in findings.notices:
                log.warning("%s", notice)
            measured = _measure(findings, trained, device)
            for name, header in HEADERS.items():
                write_csv(
                    folder.path / f"{name}.csv",
                    header,
                    (map(line.get, header) for line in findings.lines[name]),
                )
            columns, *lines = findings.manifest(folder.path)
            write_csv(folder.path / "cleaned.csv", columns, lines)

            samples, files = sets[0], [file for each in sets for file in each.files]
            size: dict[str, Any] = {"images": len(samples), "subjects": len(set(samples.columns["subject"]))}
            eers = {name: curve.eer if curve else None for name, (_, curve) in measured.items()}
            table = [
                {"set": name.replace("_", " "), "images": measured[name][0], "eer": eers[name]}
                for name in eers
            ]
            folder.update(
                settings=settings.plain(), **size, counts=findings.counts, sets=table, **provenance(device)
            )
            curves = {
                name.replace("_", " "): (roc.fmr, roc.fnmr) for name, (_, roc) in measured.items() if roc
            }
            picture = (
                None if settings.no_pictures else lambda row: file_picture(files[row], settings.bit_depth)
            )
            write_audit_report(folder, findings, curves, picture)
            folder.update(complete=True)
    return Audit(
        folder.path, **size, counts=findings.counts, kept=len(lines), eer=eers, skipped=list(samples.skipped)
    )
