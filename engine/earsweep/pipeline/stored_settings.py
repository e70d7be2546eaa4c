"""Rebuild the settings of a stored run, so that its images and its network can be read again."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from earsweep.core.errors import EarsweepError
from earsweep.core.norms import NORMS
from earsweep.data.protocols import NAMED
from earsweep.data.reading import is_store
from earsweep.settings.base import IN_MEMORY
from earsweep.settings.sweeping import SweepSettings
from earsweep.store.run import RunFolder
from earsweep.store.templates import is_template_file


def run_settings(run: RunFolder, changes: Mapping[str, Any]) -> SweepSettings:
    """Rebuild the settings that made a run, and apply those `changes` that are not None."""
    known = {entry.name for entry in fields(SweepSettings)}
    given = {name: value for name, value in run.record()["settings"].items() if name in known}
    if IN_MEMORY in (given["data"], given.get("subjects")):
        raise EarsweepError(
            f"{run.path}: was swept from arrays in memory, which a run does not keep. Save them with "
            "`numpy.savez(FILE, templates=..., subjects=...)`, and sweep that file."
        )
    for name in ("data", "boxes", "masks", "landmarks", "labels", "subjects", "weights"):
        given[name] = given.get(name) and run.setting_path(name)
    if given["weights"] and not changes.get("weights") and not given["weights"].is_file():
        raise EarsweepError(f"{run.path}: its weights, {given['weights']}, are gone. Put them back.")
    for name in ("protocol", "segmenter", "model"):  # a name or a file; a run is often named after its model
        if given[name] and given[name] not in NAMED:
            path = run.setting_path(name)
            if path.is_file() or (name == "protocol" and path.is_dir()):
                given[name] = path
    if str(given["model"]).startswith("hf:"):
        folder = run.resolved(given["model"].removeprefix("hf:"))
        given["model"] = f"hf:{folder.resolve()}" if folder.is_dir() else given["model"]
    given |= {"out": run.path, **dict.fromkeys(("overwrite", "memory", "by", "fmr", "workers", "scheduler"))}
    if given["norms"][0] not in NORMS:  # the model brings its own
        given["norms"] = None
    if is_template_file(given["data"]) or is_store(given["data"]):  # they bring their own
        given |= dict.fromkeys(("model", "align", "orient"))
    else:
        given["size"] = run.identity().size  # the defaults may have changed
        given["orient"] = run.identity().orient
        given |= {name: run.identity().details.get(name) for name in ("mean", "std")}
    return SweepSettings.parse(given | {name: value for name, value in changes.items() if value is not None})
