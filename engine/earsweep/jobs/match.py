"""`match`: the best gallery entries for each probe, and a decision."""

from collections.abc import Iterator
from contextlib import nullcontext

from earsweep.core.device import use_device
from earsweep.core.progress import Progress
from earsweep.gallery.candidates import list_candidates
from earsweep.gallery.decision import choose_threshold
from earsweep.gallery.reading import read_gallery, read_unlabelled
from earsweep.jobs.results import Candidate, Match
from earsweep.settings.encoding import MatchSettings
from earsweep.store.atomic import claim_output, write_csv
from earsweep.store.templates import require_same_origin

UNKNOWN = "unknown"
COLUMNS = ("probe", "decision", "rank", "path", "subject", "score", "matched", "tied")


def _decide(path: str, found: list[Candidate], threshold: float | None, tied: bool) -> Match:
    if threshold is None or not found:
        return Match(path, None, None, found, threshold, tied)
    if tied or found[0].score < threshold:
        return Match(path, False, UNKNOWN, found, threshold, tied)
    name = found[0].subject or found[0].path
    return Match(path, True, f"{name} (enrolled)" if name == UNKNOWN else name, found, threshold)


def _lines(matches: list[Match]) -> Iterator[tuple[object, ...]]:
    for each in matches:
        if not each.candidates:
            yield each.probe, *[""] * (len(COLUMNS) - 1)
        for rank, found in enumerate(each.candidates, 1):
            entry = found.path, found.subject, found.score
            yield each.probe, each.decision, rank, *entry, each.matched, each.tied


def match(settings: MatchSettings, progress: Progress) -> list[Match]:
    """Find the best gallery entries for each probe, and decide by the threshold whether it matches."""
    out = settings.out
    with claim_output(out, settings.overwrite, ".csv") if out else nullcontext():
        gallery = read_gallery(settings.gallery)
        probes, zero = read_unlabelled(settings.probes)
        require_same_origin(settings.gallery, gallery.origin, settings.probes, probes.origin)
        threshold = choose_threshold(settings, gallery, probes)
        pairs = len(probes.paths) * len(gallery.paths)
        with use_device(settings.device) as device, progress.task("Matching", pairs) as advance:
            scores, rows, tied = list_candidates(gallery, probes, settings.top, device, advance)
        matches = []
        for probe, path in enumerate(probes.paths):
            best = () if probe in zero else zip(rows[probe], scores[probe], strict=True)
            found = [Candidate(gallery.paths[row], gallery.subjects[row], score) for row, score in best]
            matches.append(_decide(path, found, threshold, tied[probe]))
        if out:
            write_csv(out, COLUMNS, _lines(matches))
    return matches
