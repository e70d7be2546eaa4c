"""A benchmark in words, for terminal and report: the fastest settings, their limit, and what to try."""

from collections import Counter
from collections.abc import Iterator, Sequence

from earsweep.reporting.tables import format_number
from earsweep.store.benchmark import is_beyond_noise
from earsweep.store.folder import Record
from earsweep.store.rows import BenchLine

UNSTEADY = 0.1  # a spread from which a notice is due


def _rate(line: BenchLine) -> float:
    return line.images_per_second or 0


def _remedies(best: BenchLine, tried: Sequence[BenchLine], record: Record) -> Iterator[str]:
    """Yield what may lift the bottleneck, leaving out what the grid has tried."""
    on_gpu = "gpu" in record["hardware"]
    if best.bottleneck == "read":
        yield from ("a local disk", "tar shards in place of many small files", "more cores")
    elif best.bottleneck == "decode":
        if on_gpu and all(line.decoder != "dali" for line in tried):
            yield "--decoder dali"
        yield from ("more cores", "images stored nearer to the model's size")
    elif best.bottleneck == "write":
        yield from ("a faster disk", "--dtype int8")
    else:
        if not on_gpu:
            yield "a GPU"
        elif all(line.precision not in ("fp16", "bf16") for line in tried):
            yield "--precision fp16"
        if len({line.batch for line in tried}) == 1:
            yield f"other batches (--batch {2 * best.batch},{4 * best.batch})"
        yield (
            "a smaller encoder" if record["models"][best.model]["is_encoder"] else "a smaller --size or model"
        )


def _model_answer(lines: Sequence[BenchLine], record: Record) -> str:
    """Name one model's fastest settings among those that agree with fp32."""
    name, limit = lines[0].model, record["min_cosine"]
    if not (ran := sorted(filter(_rate, lines), key=_rate, reverse=True)):
        remedy = " Try a smaller --batch." * any(line.status == "out of memory" for line in lines)
        return f"{name}: no combination ran.{remedy}"
    best, *others = [line for line in ran if (line.cosine or 0) >= limit] or ran
    size = "" if record["models"][name]["is_encoder"] else f"--size {best.size} "
    flags = f"{size}--batch {best.batch} --precision {best.precision} --decoder {best.decoder}"
    text = (
        f"{name} {'is fastest' if others else 'runs'} with {flags}, at {format_number(_rate(best))} images/s"
    )
    if best.plain_images_per_second:
        text += f", {_rate(best) / best.plain_images_per_second:.1f} times a plain loop's rate"
    text += "."
    if close := sum(not is_beyond_noise(best, line) for line in others):
        text += f" {close} other line(s) are within the noise of that."
    if (best.cosine or 0) < limit:
        text += f" But its templates agree with fp32's only to a cosine of {best.cosine:.5f}."
    elif (fastest := ran[0]) is not best and is_beyond_noise(fastest, best):
        rate, cosine = format_number(_rate(fastest)), f"{fastest.cosine:.5f}"
        text += f" {fastest.precision} reaches {rate}, but agrees with fp32 only to a cosine of {cosine}."
    text += f" The bottleneck is {best.bottleneck}"
    if best.bottleneck != "network":
        text += f": the network alone does {format_number(best.network_images_per_second or 0)} images/s"
    *first, last = _remedies(best, lines, record)
    return f"{text}. To go faster, try {', '.join(first)}{', or ' * bool(first)}{last}."


def _comparison(lines: Sequence[BenchLine], earlier: Record) -> str:
    start = f"Against the result of {earlier['date']}"
    if not (ratios := [line.ratio for line in lines if line.ratio]):
        return f"{start}: no line ran there with the same model, size, batch, precision and decoder."
    changed = [line.ratio for line in lines if line.ratio and line.beyond_noise]
    faster = sum(ratio > 1 for ratio in changed)
    counts = (
        f"{faster} faster, {len(changed) - faster} slower and {len(ratios) - len(changed)} within the noise"
    )
    span = " to ".join(dict.fromkeys(f"{ratio:.2f}" for ratio in (min(ratios), max(ratios))))
    return f"{start}: {counts}, at {span} times the rate."


def bench_answer(lines: Sequence[BenchLine], record: Record) -> list[str]:
    """Write a paragraph for each model, and one for `--against`."""
    answer = [
        _model_answer([line for line in lines if line.model == name], record) for name in record["models"]
    ]
    return answer + ([_comparison(lines, record["against"])] if record["against"] else [])


def _changes(record: Record, earlier: Record) -> Iterator[str]:
    if record["data"]["paths_fingerprint"] != earlier["data"].get("paths_fingerprint"):
        yield "it ran on other images"
    for topic in ("hardware", "versions"):
        now, before = record[topic], earlier[topic]
        for key in now | before:
            if now.get(key) != before.get(key):
                yield f"{key} was {before.get(key, 'absent')}, now {now.get(key, 'absent')}"


def bench_notices(lines: Sequence[BenchLine], record: Record) -> list[str]:
    """List what a reader must know to judge the figures."""
    notes = Counter(line.note.rstrip(".") for line in lines if line.note)
    notices = [f"{count} line(s): {note}." for note, count in notes.items()]
    if record["data"]["is_synthetic"]:
        notices.append(
            "These are small synthetic ears. Give DATA, since your own images may decode more slowly."
        )
    if any(
        record["models"][line.model]["random_weights"] and line.precision != "fp32"
        for line in filter(_rate, lines)
    ):
        notices.append("The cosine is that of random weights. Add --pretrained for the trained model's.")
    if (spread := max(line.spread or 0 for line in lines)) >= UNSTEADY:
        notices.append(f"Repeats spread by up to {spread:.0%}. Stop other work, or raise --seconds.")
    if record["against"] and (changes := "; ".join(_changes(record, record["against"]))):
        notices.append(f"The earlier result differs: {changes}.")
    return notices
