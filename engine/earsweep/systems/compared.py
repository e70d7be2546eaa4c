"""Read the systems of `compare`, put their scores on one trial list, and store what was found."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch

from earsweep.allpairs.single_row import RowScorer
from earsweep.core.errors import EarsweepError
from earsweep.core.paths import with_root
from earsweep.core.progress import Progress
from earsweep.data.pair_lists import NAMED
from earsweep.data.pairs import ListedPairs, Protocol
from earsweep.data.protocols import protocol_text, usable_protocol
from earsweep.data.samples import Samples
from earsweep.data.trials import trial_list
from earsweep.evaluation.choices import fusion_by_fold, run_leaders
from earsweep.evaluation.comparison import System
from earsweep.evaluation.fusion import person_folds
from earsweep.pipeline.corrections import corrected_columns
from earsweep.pipeline.templates import LabelledTemplates, for_measuring, load_templates
from earsweep.reporting.privacy import path_hider
from earsweep.settings.evaluation import CompareSettings
from earsweep.settings.shared import ProtocolSettings
from earsweep.store.measurements import ComparisonFolder
from earsweep.store.overlap import TrainingOverlap
from earsweep.store.rows import Difference, Skipped, SystemMetrics
from earsweep.store.run import RunFolder, TrialTable, find_row
from earsweep.store.summaries import FusionFolder
from earsweep.store.templates import is_template_file

Columns = Mapping[str, Sequence[str] | np.ndarray]

_FORMS = "Give a run, RUN:LAYER:NORM, a fusion or a template file."


@dataclass(frozen=True)
class _Source:
    name: str
    path: Path
    row: str | None


def _locate(text: str) -> tuple[Path, str | None] | None:
    """Split off a row. A folder's name and a layer's may both hold colons."""
    parts = text.split(":")
    for count in range(len(parts), 0, -1):
        if (head := ":".join(parts[:count])) and os.path.lexists(path := Path(head).expanduser()):
            return path, ":".join(parts[count:]) or None
    return None


def _sources(texts: Sequence[str]) -> list[_Source]:
    """Parse each `[NAME=]PATH[:ROW]`. A system without a name gets its file's, or else its path."""
    found = []
    for text in texts:
        name, _, rest = ("", "", text) if _locate(text) else text.partition("=")
        if not (place := _locate(rest)):
            raise EarsweepError(f"{rest or text}: no such file or folder. {_FORMS}")
        found.append((name.strip(), *place))
    # A name is handed on in the tables, so an absolute path loses the folders that all share.
    root = os.path.commonpath([path.resolve().parent for _, path, _ in found])

    def named(name: str, path: Path, row: str | None, is_short: bool) -> str:
        whole = path.resolve().relative_to(root) if path.is_absolute() else path
        return name or ":".join(filter(None, (path.resolve().name if is_short else str(whole), row)))

    shorts = [named(*each, is_short=True) for each in found]
    names = [named(*each, shorts.count(short) == 1) for each, short in zip(found, shorts, strict=True)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise EarsweepError(f"Two systems are named `{twice[0]}`. Put another NAME= in front of one.")
    return [_Source(name, path, row) for name, (_, path, row) in zip(names, found, strict=True)]


def _from_run(source: _Source) -> tuple[System, RunFolder]:
    run = RunFolder(source.path)
    saved = run.all_rows()
    row, stored = saved[find_row([row for row, _ in saved], source.row, run.path)]
    # A layer without its norm leaves a choice too.
    rivals = [number for number, (each, _) in enumerate(saved) if source.row in (None, each.layer)]
    has_dropped_rival = any(not len(saved[number][1].trial_scores) for number in rivals)
    if not len(stored.trial_scores) or (source.row and has_dropped_rival):
        raise EarsweepError(f"{run.path}: --screen dropped a row of {row.layer}. Sweep that layer alone.")
    by_fold = None
    if sum(not saved[number][0].flat for number in rivals) > 1:
        leaders = run_leaders(run, run.trials(), rivals if source.row else None)
        by_fold = [first.scores for first, *_ in leaders.values()]
    metrics = asdict(row) | {"source": row.label}
    metrics["learnables"] = None if row.kind == "Template" else row.learnables
    notices = [f"{source.name} ran on random weights."] * row.random_weights
    notices += TrainingOverlap.of([run.record()]).notices(source.name)
    curves = stored.fmr, stored.fnmr, stored.cmc
    return System(source.name, metrics, stored.trial_scores, *curves, notices, by_fold), run


def _from_fusion(source: _Source) -> tuple[System, RunFolder]:
    fusion = FusionFolder(source.path)
    search, record = fusion.search(), fusion.record()
    if not record["complete"]:
        raise EarsweepError(f"{fusion.path}: is unfinished. Run its command again.")
    terms, _ = fusion.weights()
    run = RunFolder(terms[0].run)
    if not run.find_record() or not np.array_equal(run.trials().genuine, search["genuine"]):
        cause = f"its run {run.path}, which lists its pairs, is gone or has changed"
        raise EarsweepError(f"{fusion.path}: {cause}.")
    best = record["best"]
    rows = [record["candidates"][index] for index in best["rows"]]
    metrics = best | {"source": best["layers"], "values": sum(row["values"] for row in rows)}
    metrics |= {name: record[name] for name in ("eer_nested", "exact")}
    by_fold = fusion_by_fold(fusion, run.trials())
    notices = [f"{source.name} ran on random weights."] * any(row["random_weights"] for row in rows)
    notices += TrainingOverlap.of([record]).notices(source.name)
    curves = search["fmr"], search["fnmr"], np.empty(0)
    return System(source.name, metrics, search["scores"], *curves, notices, by_fold), run


def _mismatch(names: tuple[str, str], cause: str) -> EarsweepError:
    remedy = "Make both from the same DATA, filters and protocol, without people that either learned from."
    return EarsweepError(f"{names[0]} and {names[1]} cannot be compared: {cause}. {remedy}")


def _matching_rows(ours: Columns, theirs: Columns, names: tuple[str, str]) -> np.ndarray:
    """Return their row for each of our samples. Raise if the images or their labels differ."""
    first, second = ([*map(str, columns["path"])] for columns in (ours, theirs))
    paths = [dict.fromkeys(with_root(own, set(other))) for own, other in ((first, second), (second, first))]
    lacks = [
        f"{name} lacks {len(absent):,} of the other's {len(other):,} images, such as {absent[0]}"
        for name, own, other in zip(names, paths, paths[::-1], strict=True)
        if (absent := [path for path in other if path not in own])
    ]
    if lacks:
        raise _mismatch(names, ", and ".join(lacks))
    numbers = {path: row for row, path in enumerate(paths[1])}
    rows = np.array([numbers[path] for path in paths[0]])
    a, b = np.asarray(ours["subject"]), np.asarray(theirs["subject"])[rows]
    for row in np.flatnonzero(a != b)[:1]:
        cause = f"the subject of {ours['path'][row]} is {a[row]} in one and {b[row]} in the other"
        raise _mismatch(names, cause)
    return rows


def _trial_order(ours: TrialTable, theirs: TrialTable, names: tuple[str, str], protocols: str) -> np.ndarray:
    """Return their trial for each of ours. Raise if the pairs differ."""
    rows = _matching_rows(ours.columns, theirs.columns, names)
    keys = [np.sort(pairs) @ [len(rows), 1] for pairs in (rows[ours.pairs], theirs.pairs)]
    a, b = (np.argsort(each, kind="stable") for each in keys)
    if not np.array_equal(keys[0][a], keys[1][b]):
        is_reordered = (rows != np.arange(len(rows))).any()
        detail = protocols or " with the order of their images" * is_reordered
        raise _mismatch(names, f"their pairs differ{detail}")
    return b[a.argsort()]


def _run_protocol(run: RunFolder, trials: TrialTable) -> Protocol:
    """Rebuild a run's pairs from what its folder holds."""
    record, identity = run.record(), run.identity()
    skipped = tuple(Skipped(*entry) for entry in record["skipped"])
    columns = {name: cells.tolist() for name, cells in trials.columns.items()}
    samples = Samples(run.path, "run", columns, skipped=skipped)
    if identity.protocol not in NAMED and len(trials.pairs) == record["genuine"] + record["impostor"]:
        return ListedPairs(samples.subjects, trials.pairs.astype(np.int64))
    name = identity.protocol if identity.protocol in NAMED else str(run.setting_path("protocol"))
    masks = {"same": identity.same, "different": identity.different}
    protocol = usable_protocol(ProtocolSettings.parse({"protocol": name, **masks}), samples)
    if not np.array_equal(trial_list(protocol).pairs, trials.pairs):
        raise EarsweepError(f"{run.path}: its list of pairs, {name}, has changed. Put it back.")
    return protocol


def _from_templates(
    name: str, file: LabelledTemplates, scorer: RowScorer, protocol: Protocol, progress: Progress
) -> System:
    scored = scorer.measure(protocol, progress=progress)
    curve = scored.roc
    metrics = {"eer": curve.eer, "auc": curve.auc, **scored.metrics, **scored.ranks, "exact": True}
    size = {"learnables": file.file.about.get("parameters"), "values": file.file.templates.shape[1]}
    about = size | {"source": Path(file.samples.source).name}
    curves = curve.fmr, curve.fnmr, scored.cmc
    return System(name, metrics | about, scored.trial_scores, *curves, file.training.notices(name))


def _stored_systems(sources: Sequence[_Source]) -> tuple[dict[str, System], RunFolder]:
    """Read runs and fusions, with scores in the order of the first one's trials. Also returns its run."""
    read = [(_from_fusion if FusionFolder(each.path).find_record() else _from_run)(each) for each in sources]
    (first, reference), trials = read[0], read[0][1].trials()
    systems = {}
    for system, run in read:
        corrected_columns(run, fixed=["person"])
        identities = reference.identity(), run.identity()
        protocols = [protocol_text(each.protocol, each.same, each.different) for each in identities]
        note = f" ({' against '.join(protocols)})" if protocols[0] != protocols[1] else ""
        names, own = (first.name, system.name), run.trials()
        order = _trial_order(trials, own, names, note)
        if system.by_fold is not None:
            # In other folds, its choices would have seen the people that they are tested on.
            folds = [np.sort(person_folds(each.columns["person"])[each.pairs]) for each in (trials, own)]
            if not np.array_equal(folds[0], folds[1][order]):
                raise _mismatch(names, "their `person` columns differ")
            system = replace(system, by_fold=[scores[order] for scores in system.by_fold])
        images = {each.images_fingerprint for each in identities}
        notice = f"{first.name} and {system.name} name the same images, but may have read different files."
        notices = [*system.notices, *[notice] * (len(images - {None}) > 1)]
        systems[system.name] = replace(system, scores=system.scores[order], notices=notices)
    return systems, reference


def read_systems(
    settings: CompareSettings, device: torch.device, progress: Progress
) -> tuple[list[System], TrialTable]:
    """Read the systems, and score the template files. The first run, if there is one, sets the pairs."""
    sources = _sources(settings.systems)
    for source in sources:
        if not (source.path / "run.json").exists() and not is_template_file(source.path):
            raise EarsweepError(f"{source.path}: is no system. {_FORMS}")
        if source.row and not RunFolder(source.path).find_record():
            raise EarsweepError(f"{source.path}: has no rows to choose from. Leave out `:{source.row}`.")
    files = {
        each.name: load_templates(each.path, labels=settings.labels, protocol=settings.protocol)
        for each in sources
        if is_template_file(each.path)
    }
    files = dict(zip(files, for_measuring(settings, *files.values()), strict=True))
    systems: dict[str, System] = {}
    if stored := [source for source in sources if source.name not in files]:
        if ProtocolSettings.taken_from(settings) != ProtocolSettings():
            cause = f"{stored[0].name} brings its own pairs, and the other systems get those"
            raise EarsweepError(f"{cause}. Leave out --protocol, --same and --different.")
        systems, run = _stored_systems(stored)
        first, trials = stored[0].name, run.trials()
        protocol = _run_protocol(run, trials) if files else None
    else:
        first, samples = sources[0].name, files[sources[0].name].samples
        protocol = usable_protocol(settings, samples)
        listed = trial_list(protocol)
        trials = TrialTable.of(listed.pairs, listed.genuine, samples.columns, samples.persons)
    rows = {
        name: _matching_rows(trials.columns, file.samples.columns, (first, name))
        for name, file in files.items()
    }
    for name, file in files.items():
        assert protocol
        scorer = RowScorer.of_templates(file.file.floats(file.rows[rows[name]]), device, settings.memory)
        systems[name] = _from_templates(name, file, scorer, protocol, progress)
    return [systems[source.name] for source in sources], trials


def save_comparison(
    folder: ComparisonFolder,
    systems: Sequence[System],
    lines: Sequence[SystemMetrics],
    differences: Sequence[Difference],
) -> None:
    """Write the two tables, and what the report is drawn from."""
    folder.save_lines("systems", SystemMetrics, lines)
    folder.save_lines("differences", Difference, differences)
    without_folders = path_hider([])  # a source may name a checkpoint by its path
    data = {
        "systems": [asdict(line) | {"source": without_folders(line.source)} for line in lines],
        "differences": [*map(asdict, differences)],
        "roc": {each.name: [each.fmr.tolist(), each.fnmr.tolist()] for each in systems},
        "cmc": {each.name: each.cmc.tolist() for each in systems},
        "chosen": [each.name for each in systems if each.by_fold is not None],
        "notices": [notice for each in systems for notice in each.notices],
    }
    folder.save_report_data(data)
