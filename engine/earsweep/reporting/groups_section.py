"""The groups of `--by`, as sections of a page."""

import re
from collections.abc import Sequence
from dataclasses import asdict

from earsweep.evaluation.groups import DEFAULT_FMR, MIN_PAIRS
from earsweep.evaluation.intervals import WITH_INTERVALS
from earsweep.evaluation.rates import MIN_ERRORS
from earsweep.reporting.page import Section
from earsweep.reporting.tables import Table
from earsweep.store.rows import Group

_KEYS = ("value", "genuine", "impostor", *WITH_INTERVALS, "fmr", "fnmr", "false_matches", "false_non_matches")


def group_sections(groups: Sequence[Group], fmr: float | None, subject: str) -> list[Section]:
    """Return a section for each column. Its title starts with `subject`."""
    sections, fmr = [], fmr or DEFAULT_FMR
    for column in dict.fromkeys(group.column for group in groups):
        own = [group for group in groups if group.column == column]
        lines = [asdict(group) | {"value": group.group or "(unknown)"} for group in own]
        needed = f"{MIN_ERRORS / fmr:,.0f} impostor pairs"
        if (threshold := own[0].threshold) is None:
            note = f"There is no FMR or FNMR: a threshold for an FMR of {fmr:g} needs {needed}. Raise --fmr. "
        else:
            note = (
                f"The FMR and FNMR are at one threshold, {threshold:.6g}, which keeps the FMR of all pairs "
                f"to {fmr:g}. Groups with equal EERs may still need different thresholds. "
                f"A group's FMR needs {needed} or {MIN_ERRORS} false matches. "
            )
        note += f"A rate from fewer than {MIN_PAIRS} pairs of a class is blank. "
        note += "All pairs are counted." if own[0].exact else "These are estimates from the trial list."
        table = Table("by-" + re.sub(r"\W", "-", column), lines, _KEYS)
        sections.append(Section(f"{subject} by {column}", [table, note]))
    return sections
