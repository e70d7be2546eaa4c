"""The sentences that open a sweep's report: the best row, what it is worth, and what to try next."""

from collections.abc import Iterator, Sequence
from itertools import islice

from earsweep.core.norms import NORMS
from earsweep.store.folder import Record
from earsweep.store.rows import Row

FEW_PEOPLE = 30


def _next_steps(rows: Sequence[Row], people: int) -> Iterator[str]:
    """Yield what the run has not tried, the most promising first."""
    first = rows[0]
    if first.random_weights:
        yield "the trained model (leave out --random-weights)"
    if people < FEW_PEOPLE:
        yield f"more people ({people} give only a rough figure)"
    if first.kind == "Template":
        yield "`earsweep compare` against another system"
        return
    if first.norm not in NORMS:
        yield "`earsweep fuse` with a network's sweep"
        return
    if not first.centre:
        yield "--centre (it subtracts the mean template, and often lowers the EER)"
    if len({row.layer for row in rows}) == 1:
        yield "more layers (leave out --layers)"
    if len({row.norm for row in rows}) == 1:
        yield "other norms (--norms all)"
    yield "`earsweep fuse` with another model's sweep"
    yield "`earsweep fit` (it learns a small template from your labels)"


def sweep_answer(record: Record, rows: Sequence[Row], best: Record, people: int) -> str:
    """Write two or three sentences. `best` is the best row with its intervals."""
    name, eer = f"{best['layer']} under the {best['norm']} norm", f"{best['eer']:.2%}"
    if len(rows) < record["rows"]:
        return f"The best layer so far is {name}, with an EER of {eer}. Run the command again to finish."
    if best["flat"]:
        return "No row tells the images apart: their scores differ only by rounding. Try other layers."
    advice = f"Next, try {' or '.join(islice(_next_steps(rows, people), 2))}."
    if len(rows) == 1:
        is_file = best["kind"] == "Template"
        system = "The templates have" if is_file else f"The one layer, {best['layer']}, has"
        worth = "There are too few people to say how far that holds for new ones."
        if best["eer_low"] is not None:
            worth = f"On new people like these, expect {best['eer_low']:.2%} to {best['eer_high']:.2%}."
        return f"{system} an EER of {eer}. {worth} {advice}"
    worth = "Choosing it here flatters that figure, and there are too few people to measure by how much."
    if (nested := record.get("eer_nested")) is not None:
        ends = record.get("eer_nested_interval")
        span = f", with a 95% interval of {ends[0]:.2%} to {ends[1]:.2%}" if ends else ""
        worth = (
            f"On new people, a layer chosen in this way has an EER of {nested:.2%} (the nested EER{span})."
        )
    elif record.get("folds") is None:
        worth = "Choosing it here flatters that figure: run the `sweep` command again to measure by how much."
    return f"The best layer is {name}, with an EER of {eer} on these people. {worth} {advice}"
