"""Files that belong to images: masks, landmarks and canvases."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path, PurePosixPath

from earsweep.core.errors import EarsweepError
from earsweep.data.samples import Samples, split_tag
from earsweep.data.table import clean_path


def relative_names(samples: Samples, suffix: str) -> list[str]:
    """Return each image's relative path with another suffix. No name can lead out of its folder."""
    names: dict[str, str] = {}
    found = []
    home = PurePosixPath(Path(samples.source).parent.absolute())
    for path in samples.paths:
        image, tag = split_tag(path)
        pure = PurePosixPath(image)
        pure = pure.relative_to(home) if pure.is_relative_to(home) else pure
        parts = [part for part in pure.parts if part.strip("/") not in ("", "..") and not part.endswith(":")]
        name = str(PurePosixPath(*parts).with_suffix("")) + tag + suffix
        if names.setdefault(name, path) != path:
            raise EarsweepError(f"{samples.source}: {names[name]} and {path} would share {name}. Rename one.")
        found.append(name)
    return found


def _in_folder(samples: Samples, folder: Path, suffixes: Sequence[str]) -> list[Path]:
    """Find each image's file as `1.png` or `1.jpg.png`, with the first of the suffixes, in any letter case.

    One of several boxes takes `1#L.png`, or else its photograph's file. Where there is none, the first
    of those names stands for it.
    """

    @cache
    def listing(parent: Path) -> dict[tuple[str, str], Path]:
        files = sorted(parent.iterdir()) if parent.is_dir() else []
        return {(file.stem, file.suffix.lower()): file for file in files}

    def find(row: int, usual: Path) -> Path:
        if usual.exists():
            return usual
        image, known = samples.files[row] if samples.files else None, listing(usual.parent)
        own = usual.stem, PurePosixPath(samples.paths[row]).name
        shared = [split_tag(stem)[0] for stem in own] if samples.has_boxes else []
        keys = [(stem, suffix) for stems in (own, shared) for suffix in suffixes for stem in stems]
        found = filter(None, map(known.get, keys))
        # The folder may be that of the images.
        return next(
            (file for file in found if not isinstance(image, Path) or file.resolve() != image.resolve()),
            usual,
        )

    return [find(row, folder / name) for row, name in enumerate(relative_names(samples, suffixes[0]))]


def find_sidecars(
    samples: Samples, folder: Path | None, column: str, suffixes: Sequence[str]
) -> dict[str, Path | None] | None:
    """Map each sample's path to its file in `folder`, or else in the manifest's `column`.

    Return None if there is neither a folder nor such a column.
    """
    files: list[Path | None]
    if folder is not None:
        files = [*_in_folder(samples, folder, suffixes)]
    elif any(cells := samples.columns.get(column, ())):
        files = [Path(samples.source).parent / clean_path(cell) if cell else None for cell in cells]
    else:
        return None
    if not any(file and file.exists() for file in files):
        cause = f"no image's {column} file exists, such as {next(filter(None, files))}"
        hint = f"In a folder, each sits at its image's path relative to DATA, as {', '.join(suffixes)}."
        raise EarsweepError(f"{folder or samples.source}: {cause}. {hint}")
    return dict(zip(samples.paths, files, strict=True))
