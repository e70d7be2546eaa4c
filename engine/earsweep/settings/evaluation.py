"""Settings of the commands that start from scores."""

from pathlib import Path
from typing import Any

from earsweep.core.errors import EarsweepError
from earsweep.core.norms import HANDCRAFTED, NORMS
from earsweep.settings import parse, shared
from earsweep.settings.base import Settings, argument, setting, switch
from earsweep.settings.sweeping import ScoreSettings


class SearchSettings(Settings, topic="Fusion"):
    max_learnables: int | None = setting(
        parse.learnables,
        "N",
        "Parameter limit of a fusion, as 2M. Two layers of one network count as the deeper one.",
    )
    quick: bool = switch("Use the stored sample of pairs, and do not score all again.")


class FuseSettings(SearchSettings, shared.FolderSettings, shared.DeviceSettings, topic="Fusion"):
    """Find the best score fusion of layers from one or more sweeps, and measure it on unseen people.

    Example: earsweep fuse runs/resnet18 runs/vit --with runs/hog --out runs/fused
    """

    runs: tuple[Path, ...] = argument(parse.paths, "RUN...", "Folders that `sweep` wrote.")
    with_: tuple[Path, ...] = setting(
        parse.paths, "RUN...", "Runs whose best row joins every fusion. Give it last.", ()
    )
    join_last: bool = switch(
        "Choose the layers first, and add --with to the best only, as the layer-sweep paper does."
    )
    norms: tuple[str, ...] | None = setting(parse.norms, "A,B", "Use only rows with these norms.")
    memory: int | None = setting(parse.byte_count, "SIZE", "Budget for scoring all pairs again.")


class EvaluateSettings(
    shared.MeasureSettings,
    shared.LabelSettings,
    shared.ProtocolSettings,
    shared.GroupSettings,
    shared.OverwriteSettings,
    shared.DeviceSettings,
    topic="Scores",
):
    """Compute the metrics of any system's scores or templates, or a gallery's ranks and FNIR against FPIR.

    Example: earsweep evaluate --genuine genuine.txt --impostor impostor.txt --out runs/theirs
    """

    scores: Any = argument(
        parse.array, "SCORES", "A CSV of score and genuine, bob's scores, or templates.", None
    )
    genuine: Any = setting(parse.array, "FILE", "Genuine scores, one per line.")
    impostor: Any = setting(parse.array, "FILE", "Impostor scores, one per line.")
    distance: bool = switch("The scores are distances: lower means more alike.")
    gallery: Path | None = setting(parse.path, "FILE", "Measure identification in this template file.")
    probes: Path | None = setting(parse.path, "FILE", "The templates to search for in --gallery.")
    out: Path | None = setting(parse.path, "FOLDER", "Also write a report to this folder.")
    data: Path | None = setting(parse.path, "DATA", "Where the report finds the images, if they moved.")
    memory: int | None = setting(parse.byte_count, "SIZE", "Budget for scoring templates.")
    no_pictures: bool = switch("Write no pictures.html, which shows the worst images.")

    def __post_init__(self) -> None:
        sources = sum(
            source is not None for source in (self.scores, self.templates, self.genuine, self.gallery)
        )
        pairs = (self.genuine, self.impostor), (self.gallery, self.probes)
        if sources != 1 or any((a is None) != (b is None) for a, b in pairs):
            raise EarsweepError(
                "Give either SCORES, or both --genuine and --impostor, or --templates, "
                "or both --gallery and --probes."
            )
        if self.gallery and (unused := self.template_flags() + ["--distance"] * self.distance):
            raise EarsweepError(f"{unused[0]} has no use with --gallery. Leave it out.")
        if self.protocol == "uerc2023" and (self.same or self.different or self.by):
            raise EarsweepError(
                "--protocol uerc2023 has its own groups. Leave out --same, --different and --by."
            )
        if self.fmr and not self.by:
            raise EarsweepError("--fmr sets the threshold of --by. Add that, or read the FNMR at fixed FMRs.")

    def template_flags(self) -> list[str]:
        """The flags that were given and apply to templates alone."""
        given = {"--labels": self.labels is not None, "--subjects": self.subjects is not None}
        given |= {"--protocol": self.protocol != "all-pairs", "--by": bool(self.by)}
        given |= {"--same": bool(self.same), "--different": bool(self.different)}
        return [name for name, used in given.items() if used]


class CompareSettings(
    shared.FolderSettings,
    shared.MeasureSettings,
    shared.ProtocolSettings,
    shared.DeviceSettings,
    topic="Systems",
):
    """Compare systems on the same pairs, with paired intervals and corrected p-values.

    Example: earsweep compare runs/resnet18 hog=runs/hog ours=templates.npz --out runs/compared
    """

    systems: tuple[str, ...] = argument(
        parse.texts,
        "SYSTEM...",
        "A run (its best row), RUN:LAYER:NORM, a fusion or a template file. NAME= in front names it.",
    )
    labels: Path | None = setting(parse.path, "CSV", "A manifest or a list of paths for the templates.")
    memory: int | None = setting(parse.byte_count, "SIZE", "Budget for scoring templates.")

    def __post_init__(self) -> None:
        if len(self.systems) < 2:
            raise EarsweepError("There is one SYSTEM, and nothing to compare it with. Add another.")


class AuditSettings(shared.DataSettings, shared.FolderSettings, shared.DecodeSettings, topic="Audit"):
    """Find duplicates, probably wrong labels, subjects that are one person, and overlap with a training set.

    It also writes a cleaned manifest.

    Example: earsweep audit ears --against training-ears --out runs/audit
    """

    against: Path | None = setting(parse.path, "DATA", "A training set that must not overlap with DATA.")
    encoder: Path | None = setting(
        parse.path, "ENCODER", "Judge labels with this encoder. Default: a layer of ResNet-18."
    )
    no_pictures: bool = switch("Write no pictures.html, which shows the findings.")


class ScoresSettings(shared.OverwriteSettings, shared.DeviceSettings, topic="Run"):
    """Write all scores of one layer of a sweep, as bob.bio.base's CSV or as a Zarr matrix.

    Example: earsweep scores runs/resnet18 --row layer3.1.act2:channel --out scores.csv
    """

    run: Path = argument(parse.path, "RUN", "The folder that `sweep` wrote.")
    row: str | None = setting(str, "LAYER[:NORM]", "The row to write. Default: the best.")
    out: Path = setting(parse.path, "FILE", "A name that ends in .csv or .zarr.", required=True)
    both_directions: bool = switch(
        "Write each pair twice, once for each image as the probe. bob's rank-1 needs it."
    )
    data: Path | None = setting(parse.path, "DATA", "Where the run's data is now, if it has moved.")
    model: Any = setting(parse.model, "MODEL", "The run's model, if its name does not find it.")
    memory: int | None = setting(parse.byte_count, "SIZE", "Budget for activations and scores.")

    def __post_init__(self) -> None:
        if self.both_directions and self.out.suffix.lower() == ".zarr":
            raise EarsweepError("--both-directions is for a CSV, since a matrix has both. Leave it out.")


class StudySettings(SearchSettings, shared.DryRunSettings, ScoreSettings, topic="Model"):
    """Run the layer-sweep paper's experiment: sweep each model, then fuse each CNN with each ViT.

    Example: earsweep study ears --cnns resnet18.a1_in1k --vits hf:facebook/dinov2-small --out runs/study
    """

    cnns: tuple[str, ...] = setting(parse.names, "MODEL,...", "The CNNs to sweep.", required=True)
    vits: tuple[str, ...] = setting(parse.names, "MODEL,...", "The ViTs to sweep.", required=True)
    handcrafted: tuple[str, ...] = setting(parse.names, "A,B", "Added to each best fusion.", HANDCRAFTED)
    fuse_norm: str = setting(parse.choice(*NORMS), "NORM", "The norm of the tables and fusions.", "channel")
    shallow: bool = switch(
        "Also fuse early layers, as in the lower half of Table III: up to 200,000 learnables of the CNN, "
        "and the first half of the ViT. --max-learnables sets one limit for both instead."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if odd := set(self.handcrafted) - {*HANDCRAFTED, "none"}:
            raise EarsweepError(f"--handcrafted {odd.pop()}: expected lbp, hog, sift or none.")
        if self.fuse_norm not in self.norms:
            raise EarsweepError(f"--fuse-norm {self.fuse_norm} is not among --norms. Add it there.")
