"""`match`: the best gallery entries for each probe, and a decision."""

import logging
from collections.abc import Iterator

from earsweep.core.device import use_device
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.jobs.results import Candidate, Match
from earsweep.scoring.search import search_gallery
from earsweep.settings.encoding import MatchSettings
from earsweep.store.atomic import require_absent, write_csv
from earsweep.store.templates import TemplateFile, read_templates

log = logging.getLogger(__name__)

UNKNOWN, DEFAULT_FMR = "unknown", 1e-3


def _require_same_encoder(gallery: TemplateFile, probes: TemplateFile, settings: MatchSettings) -> None:
    first, second = (
        f"encoder {file.encoder or 'unnamed'} with {file.templates.shape[1]} values"
        for file in (gallery, probes)
    )
    if first != second:
        raise EarsweepError(
            f"{settings.gallery} is from {first}, and {settings.probes} from {second}. "
            "Their scores would mean nothing. Embed both with one encoder."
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
    if threshold is None:
        return Match(path, None, None, found)
    matched = found[0].score >= threshold
    return Match(path, matched, found[0].subject or found[0].path if matched else UNKNOWN, found)


def _lines(matches: list[Match]) -> Iterator[tuple[object, ...]]:
    for each in matches:
        for rank, found in enumerate(each.candidates, 1):
            yield each.probe, each.decision, rank, found.path, found.subject, found.score


def match(settings: MatchSettings, progress: Progress) -> list[Match]:
    """Find the best gallery entries for each probe, and decide by the threshold whether it matches."""
    gallery, probes = read_templates(settings.gallery), read_templates(settings.probes)
    _require_same_encoder(gallery, probes, settings)
    if settings.out:
        require_absent(settings.out, settings.overwrite, ".csv")
    threshold = _threshold(gallery, settings)
    matches = []
    with use_device(settings.device) as device, progress.task("Matching", len(probes.paths)) as advance:
        ranked = search_gallery(gallery, probes, settings.top, device, advance)
        for path, best in zip(probes.paths, ranked, strict=True):
            found = [Candidate(gallery.paths[row], gallery.subjects[row], score) for row, score in best]
            matches.append(_decide(path, found, threshold))
    if settings.out:
        write_csv(settings.out, ("probe", "decision", "rank", "path", "subject", "score"), _lines(matches))
    return matches
