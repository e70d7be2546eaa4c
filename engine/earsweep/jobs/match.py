"""`match`: the best gallery entries for each probe, and a decision."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from earsweep.core.device import use_device
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.data.table import clean_path
from earsweep.jobs.results import Candidate, Match
from earsweep.pipeline.labelling import clean_samples
from earsweep.pipeline.templates import warn_of_skipped, zero_rows
from earsweep.scoring.search import search_gallery
from earsweep.settings.encoding import MatchSettings
from earsweep.store.atomic import claim_output, write_csv
from earsweep.store.templates import TemplateFile, read_templates

log = logging.getLogger(__name__)

UNKNOWN, DEFAULT_FMR = "unknown", 1e-3


def _require_same_encoder(gallery: TemplateFile, probes: TemplateFile, settings: MatchSettings) -> None:
    # Older files have their encoder's fingerprint even if `embed` was given another preprocessing.
    steps = [name for name in ("align", "orient") if name in gallery.about and name in probes.about]
    first, second = (
        f"encoder {file.encoder or 'unnamed'} with {file.templates.shape[1]} values"
        + "".join(f", --{name} {file.about[name]}" for name in steps)
        for file in (gallery, probes)
    )
    if first != second:
        raise EarsweepError(
            f"{settings.gallery} is from {first}, and {settings.probes} from {second}. Their scores would "
            "mean nothing. Embed both with one encoder, and the same --align and --orient."
        )


def _threshold(gallery: TemplateFile, settings: MatchSettings) -> float | None:
    """Return `--threshold`, or else the gallery's stored threshold for the FMR, or None if it has none."""
    if settings.threshold is not None:
        return settings.threshold
    stored = gallery.about.get("thresholds", {})
    known = {float(fmr): value for fmr, value in stored.items() if value is not None}
    if (fmr := settings.fmr or DEFAULT_FMR) in known:
        if (chance := 1 - (1 - fmr) ** len(gallery.paths)) > 0.1:
            text = "An FMR holds per comparison. Against this gallery, up to %.0f%% of strangers may match."
            log.warning(text, 100 * chance)
        return known[fmr]
    advice = (f"It has those for {', '.join(map(str, known))}. " if known else "") + "Give --threshold."
    if settings.fmr:
        raise EarsweepError(f"{settings.gallery}: has no threshold for --fmr {fmr}. {advice}")
    text = "No decisions are made: %s has no threshold for an FMR of %s. %s"
    log.warning(text, settings.gallery, fmr, advice)
    return None


def _decide(path: str, found: list[Candidate], threshold: float | None) -> Match:
    if threshold is None or not found:
        return Match(path, None, None, found)
    matched = found[0].score >= threshold
    return Match(path, matched, found[0].subject or found[0].path if matched else UNKNOWN, found)


def _lines(matches: list[Match]) -> Iterator[tuple[object, ...]]:
    for each in matches:
        if not each.candidates:
            yield each.probe, "", "", "", "", ""
        for rank, found in enumerate(each.candidates, 1):
            yield each.probe, each.decision, rank, found.path, found.subject, found.score


def _read(path: Path) -> tuple[TemplateFile, dict[int, str]]:
    """Read a template file, and find its zero templates. Warn of those, and of repeated paths."""
    file = read_templates(path)
    warn_of_skipped(path, file.paths, zero := zero_rows(file))
    if len(zero) == len(file.paths):
        raise EarsweepError(f"{path}: every template is all zero. Check how it was made.")
    ((name, count),) = Counter(map(clean_path, file.paths)).most_common(1)
    if count > 1:
        log.warning("%s: %s is the path of %d rows, which the result cannot tell apart.", path, name, count)
    return file, zero


def _read_gallery(path: Path) -> TemplateFile:
    """Read a gallery without its zero templates, and with its subjects under a manifest's rules."""
    file, zero = _read(path)
    subjects = clean_samples(path, {"subject": file.subjects}, file.is_from_embed).columns["subject"]
    file = replace(file, subjects=subjects)
    if zero:
        file = file.take([row for row in range(len(file.paths)) if row not in zero])
    if unknown := file.subjects.count(""):
        text = "%s: %d of %d entries have no subject. The decision for a match with one is its path."
        log.warning(text, path, unknown, len(file.paths))
    return file


def match(settings: MatchSettings, progress: Progress) -> list[Match]:
    """Find the best gallery entries for each probe, and decide by the threshold whether it matches."""
    out = settings.out
    with claim_output(out, settings.overwrite, ".csv") if out else nullcontext():
        gallery = _read_gallery(settings.gallery)
        probes, zero = _read(settings.probes)
        _require_same_encoder(gallery, probes, settings)
        threshold = _threshold(gallery, settings)
        matches = []
        with use_device(settings.device) as device, progress.task("Matching", len(probes.paths)) as advance:
            ranked = search_gallery(gallery, probes, settings.top, device, advance)
            for probe, (path, best) in enumerate(zip(probes.paths, ranked, strict=True)):
                found = [Candidate(gallery.paths[row], gallery.subjects[row], score) for row, score in best]
                matches.append(_decide(path, [] if probe in zero else found, threshold))
        if out:
            write_csv(out, ("probe", "decision", "rank", "path", "subject", "score"), _lines(matches))
    return matches
