"""A folder of one PNG per image, as `segment` and `warp` write it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from earsweep.core.errors import EarsweepError, require_regular
from earsweep.store.atomic import atomic_write
from earsweep.store.folder import OutputFolder, Record
from earsweep.store.inputs import require_unread

MARKER = "earsweep.json"
SHEET = "contact-sheet.jpg"
SEGMENTER = "segmenter.safetensors"
FALLBACK_KEY = "earsweep fallback"  # a PNG text entry, so that the note travels with its mask


class PictureFolder(OutputFolder):
    """A folder of PNGs. The record lists them, so that no other file is ever removed."""

    format = "earsweep picture folder"
    marker = MARKER
    contents = ("skipped.csv", "fallbacks.csv", "fans.npz", SHEET, SEGMENTER)

    def _pictures(self) -> list[str]:
        names = (self.find_record() or {}).get("pictures", [])
        return [name for name in names if not {"..", "/"} & set(PurePosixPath(name).parts)]

    def own_paths(self) -> list[Path]:
        return [*(self.path / name for name in self._pictures()), *super().own_paths()]

    def _require_no_inputs(self) -> None:
        for folder in {folder for name in self._pictures() for folder in PurePosixPath(name).parents}:
            require_unread(self.path / folder)
        super()._require_no_inputs()

    def require_free(self, names: Sequence[str]) -> None:
        """Raise if a name belongs to a file that earsweep did not write, even with --overwrite."""
        ours = set(self._pictures())
        for file in (self.path / name for name in names if name not in ours):
            if file.exists():
                raise EarsweepError(
                    f"{file}: is a file of yours, and would be replaced. Choose another --out."
                )

    @contextmanager
    def claim_pictures(self, identity: Record, names: Sequence[str], overwrite: bool) -> Iterator[None]:
        """Claim the folder, and record the names of the pictures that will be written."""
        self.require_free(names)
        with self.claim(identity, overwrite):
            self.update(pictures=list(names), complete=False)
            yield

    def has(self, name: str) -> bool:
        """Return whether the picture exists and passes its checksums."""
        require_regular(self.path / name)
        try:
            with Image.open(self.path / name, formats=["PNG"]) as picture:
                picture.verify()
        except (OSError, SyntaxError):
            return False
        return True

    def save(self, name: str, pixels: np.ndarray, text: dict[str, str]) -> None:
        """Write one PNG, with `text` as its text entries."""
        notes = PngInfo()
        for key, value in text.items():
            notes.add_text(key, value)
        with atomic_write(self.path / name, durable=False) as file:
            Image.fromarray(pixels).save(file, "PNG", pnginfo=notes, compress_level=3)


def save_sheet(folder: Path, sheet: Image.Image) -> None:
    with atomic_write(folder / SHEET) as file:
        sheet.save(file, "JPEG", quality=90, subsampling=0)
