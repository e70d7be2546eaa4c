"""`match`: the best gallery entries for each probe, and a decision."""

import logging
from collections.abc import Iterator

import numpy as np
import torch

from earsweep.core.device import use_device
from earsweep.core.errors import EarsweepError
from earsweep.core.progress import Progress
from earsweep.jobs.results import Candidate, Match
from earsweep.settings.encoding import MatchSettings
from earsweep.store.atomic import require_absent, write_csv
from earsweep.store.templates import TemplateFile, read_templates

log = logging.getLogger(__name__)

UNKNOWN, DEFAULT_FMR = "unknown", 1e-3
PROBES_AT_ONCE, GALLERY_AT_ONCE = 2048, 16384


def _require_alike(gallery: TemplateFile, probes: TemplateFile, settings: MatchSettings) -> None:
    made = [
        f"encoder {file.encoder or 'unnamed'} with {file.templates.shape[1]} values"
        for file in (gallery, probes)
    ]
    if made[0] != made[1]:
        raise EarsweepError(
            f"{settings.gallery} is from {made[0]}, and {settings.probes} from {made[1]}. "
            f"Their scores would mean "
            "nothing. Embed both with one encoder."
        )


def _threshold(gallery: TemplateFile, settings: MatchSettings) -> float | None:
    if settings.threshold is not None:
        return settings.threshold
    known = {
        float(fmr): value for fmr, value in gallery.about.get("thresholds", {}).items() if value is not None
    }
    if (fmr := settings.fmr or DEFAULT_FMR) in known:
        if (chance := 1 - (1 - fmr) ** len(gallery.paths)) > 0.1:
            log.warning(
                "An FMR holds per comparison. Against this gallery, up to %.0f%% of strangers may match.",
                100 * chance,
            )
        return known[fmr]
    advice = (f"It has those for {', '.join(map(str, known))}. " if known else "") + "Give --threshold."
    if settings.fmr:
        raise EarsweepError(f"{settings.gallery}: has no threshold for --fmr {fmr}. {advice}")
    log.warning(
        "No decisions are made: %s has no threshold for an FMR of %s. %s", settings.gallery, fmr, advice
    )
    return None


def _top(gallery: TemplateFile, probes: np.ndarray, count: int, device: torch.device) -> tuple[list, list]:
    """The best scores and their rows, the best first."""
    block, scores, rows = torch.from_numpy(probes).to(device), [], []
    for start in range(0, len(gallery.paths), GALLERY_AT_ONCE):
        entries = torch.from_numpy(gallery.floats(slice(start, start + GALLERY_AT_ONCE))).to(device)
        best = (block @ entries.T).topk(min(count, len(entries)))
        scores.append(best.values)
        rows.append(best.indices + start)
    best = torch.cat(scores, 1).topk(min(count, len(gallery.paths)))
    return best.values.tolist(), torch.cat(rows, 1).gather(1, best.indices).tolist()


def _lines(matches: list[Match]) -> Iterator[tuple[object, ...]]:
    for each in matches:
        for rank, found in enumerate(each.candidates, 1):
            yield each.probe, each.decision, rank, found.path, found.subject, found.score


def match(settings: MatchSettings, progress: Progress) -> list[Match]:
    gallery, probes = read_templates(settings.gallery), read_templates(settings.probes)
    _require_alike(gallery, probes, settings)
    if settings.out:
        if settings.out.suffix.lower() != ".csv":
            raise EarsweepError(f"--out {settings.out}: expected a name that ends in .csv.")
        require_absent(settings.out, settings.overwrite)
    threshold, matches = _threshold(gallery, settings), []
    with use_device(settings.device) as device, progress.task("Matching", len(probes.paths)) as advance:
        for start in range(0, len(probes.paths), PROBES_AT_ONCE):
            span = slice(start, start + PROBES_AT_ONCE)
            for path, scores, rows in zip(
                probes.paths[span], *_top(gallery, probes.floats(span), settings.top, device), strict=True
            ):
                found = [
                    Candidate(gallery.paths[row], gallery.subjects[row], score)
                    for row, score in zip(rows, scores, strict=True)
                ]
                matched = None if threshold is None else scores[0] >= threshold
                decision = (
                    None if matched is None else found[0].subject or found[0].path if matched else UNKNOWN
                )
                matches.append(Match(path, matched, decision, found))
            advance(len(probes.paths[span]))
    if settings.out:
        settings.out.parent.mkdir(parents=True, exist_ok=True)
        write_csv(settings.out, ("probe", "decision", "rank", "path", "subject", "score"), _lines(matches))
    return matches
