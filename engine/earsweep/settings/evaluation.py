"""The commands that start from scores."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from earsweep.core.errors import EarsweepError
from earsweep.core.memory import parse_bytes
from earsweep.scoring.norms import HANDCRAFTED, NORMS
from earsweep.settings.base import Settings, setting
from earsweep.settings.parse import (
    as_learnables,
    as_model,
    as_names,
    as_norms,
    as_path,
    as_paths,
    choice,
    switch,
)
from earsweep.settings.shared import OUT, OVERWRITE, DeviceSettings
from earsweep.settings.sweeping import ScoreSettings


@dataclass(frozen=True, kw_only=True)
class SearchSettings(Settings):
    max_learnables: int | None = setting(as_learnables, "N", "Only combinations this small, as 2M.", None)
    quick: bool = setting(switch, "", "Stay on the trial list: score nothing again on all pairs.", False)


@dataclass(frozen=True, kw_only=True)
class FuseSettings(SearchSettings, DeviceSettings):
    """Fuse one row from each run, or two rows of one run, and measure the choice on unseen people."""

    runs: tuple[Path, ...] = setting(as_paths, "RUN...", "Folders that `sweep` wrote.", positional=True)
    with_: tuple[Path, ...] = setting(as_paths, "RUN...", "Runs whose best row joins every combination.", ())
    join_last: bool = setting(switch, "", "Choose the layers first; --with joins the winner alone.", False)
    norms: tuple[str, ...] | None = setting(
        as_norms, "A,B", "Only rows with these norms. Default: all.", None
    )
    memory: int | None = setting(parse_bytes, "SIZE", "Budget for scoring again on all pairs.", None)
    out: Path = setting(as_path, "FOLDER", OUT)
    overwrite: bool = setting(switch, "", OVERWRITE, False)


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(DeviceSettings):
    """Give the figures of another system's scores."""

    scores: Path | None = setting(
        as_path,
        "SCORES",
        "A CSV with `score` and `genuine`, one of bob's, or a template file.",
        None,
        positional=True,
    )
    genuine: Path | None = setting(as_path, "FILE", "Genuine scores, one per line.", None)
    impostor: Path | None = setting(as_path, "FILE", "Impostor scores, one per line.", None)
    distance: bool = setting(switch, "", "Lower scores mean more alike.", False)
    out: Path | None = setting(as_path, "FOLDER", "Also write a report there.", None)
    overwrite: bool = setting(switch, "", OVERWRITE, False)

    def __post_init__(self) -> None:
        if (self.genuine is None, self.impostor is None) != (self.scores is not None,) * 2:
            raise EarsweepError("Give either SCORES, or both --genuine and --impostor.")


@dataclass(frozen=True, kw_only=True)
class ScoresSettings(DeviceSettings):
    """Write all scores of one row of a run, as bob.bio.base's CSV or as a Zarr matrix."""

    run: Path = setting(as_path, "RUN", "The folder that `sweep` wrote.", positional=True)
    row: str | None = setting(str, "LAYER[:NORM]", "Which row. Default: the best.", None)
    out: Path = setting(as_path, "FILE", "A name that ends in .csv or .zarr.")
    overwrite: bool = setting(switch, "", OVERWRITE, False)
    data: Path | None = setting(as_path, "DATA", "Where the run's data is now, if it has moved.", None)
    model: Any = setting(as_model, "MODEL", "The run's model, if its name does not find it.", None)
    memory: int | None = setting(parse_bytes, "SIZE", "Budget for activations and scores.", None)


@dataclass(frozen=True, kw_only=True)
class StudySettings(SearchSettings, ScoreSettings):
    """The layer-sweep paper's experiment: sweep each model, then fuse each CNN with each ViT."""

    cnns: tuple[str, ...] = setting(as_names, "MODEL,...", "The first of each fused pair.")
    vits: tuple[str, ...] = setting(as_names, "MODEL,...", "The second of each fused pair.")
    handcrafted: tuple[str, ...] = setting(as_names, "A,B", "They join each winner.", HANDCRAFTED)
    fuse_norm: str = setting(choice(*NORMS), "NORM", "Of the tables and the fusions.", "channel")
    out: Path = setting(as_path, "FOLDER", OUT)
    overwrite: bool = setting(switch, "", OVERWRITE, False)

    def __post_init__(self) -> None:
        if odd := set(self.handcrafted) - {*HANDCRAFTED, "none"}:
            raise EarsweepError(f"--handcrafted {odd.pop()}: expected lbp, hog, sift or none.")
        if self.fuse_norm not in self.norms:
            raise EarsweepError(f"--fuse-norm {self.fuse_norm} is not among --norms. Add it there.")
