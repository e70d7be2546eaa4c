"""What the running command reads. Whatever removes or replaces a file asks here first."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from earsweep.core.errors import EarsweepError

_PICTURES = (".png", ".jpg", ".jpeg")  # the kinds that earsweep writes


@dataclass
class _Inputs:
    named: dict[Path, Path]  # as each was given, by its real path
    images: set[Path] = field(default_factory=set)  # real paths
    listed: list[Sequence[object]] = field(default_factory=list)  # images that are not resolved yet

    def has_image(self, real: Path) -> bool:
        real_folder = cache(_real)
        while self.listed:
            files = (file for file in self.listed.pop() if isinstance(file, Path))
            self.images.update(_real(f) if f.is_symlink() else real_folder(f.parent) / f.name for f in files)
        return real in self.images


_CURRENT: ContextVar[_Inputs | None] = ContextVar("inputs", default=None)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


@contextmanager
def protected(paths: Iterable[Path]) -> Iterator[None]:
    """Keep these files and folders, and those of an enclosing block, from being removed or replaced."""
    named = {_real(path): path for path in filter(os.path.exists, paths)}
    outer = _CURRENT.get()
    token = _CURRENT.set(_Inputs(named | (outer.named if outer else {})))
    try:
        yield
    finally:
        _CURRENT.reset(token)


def protect_images(files: Sequence[object]) -> None:
    """Add the files that a folder or a manifest lists. They are resolved only if a picture is replaced."""
    if inputs := _CURRENT.get():
        inputs.listed.append(files)


def _refusal(given: Path) -> EarsweepError:
    cause = "is an input of this command, and its output would replace it"
    return EarsweepError(f"{given}: {cause}. Write the output elsewhere, or move the input first.")


def require_unread(folder: Path) -> None:
    """Raise if a folder whose pictures are about to be removed is itself an input, such as DATA or masks."""
    if (inputs := _CURRENT.get()) and (given := inputs.named.get(_real(folder))):
        raise _refusal(given)


def require_no_input(path: Path) -> None:
    """Raise if a file or folder that is about to be removed or replaced is an input, or holds one."""
    if (inputs := _CURRENT.get()) is None or not path.exists():
        return
    real = _real(path)
    for own, given in inputs.named.items():
        if own.is_relative_to(real):
            raise _refusal(given)
    if real.suffix.lower() in _PICTURES and inputs.has_image(real):
        raise _refusal(path)
