"""The images that an audit reads: those of DATA, and then those of `--against`."""

import logging
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path

import numpy as np

from earsweep.core.errors import EarsweepError
from earsweep.data.boxes import BOX, FRAME
from earsweep.data.member_paths import home_of
from earsweep.data.reading import read_data, read_samples
from earsweep.data.samples import Samples, split_tag
from earsweep.data.table import clean_path
from earsweep.encoder.folder import EncoderFolder
from earsweep.imaging.pixels import ImageFacts, Reader, require_usable
from earsweep.pipeline.exclusions import people_with
from earsweep.pipeline.preprocess import warn_of_problems
from earsweep.settings.evaluation import AuditSettings
from earsweep.store.fingerprint import fingerprint
from earsweep.store.folder import Record

log = logging.getLogger(__name__)


def list_sets(settings: AuditSettings, reader: Reader) -> tuple[list[Samples], Record, set[str]]:
    """Return the listed sets, the output folder's identity, and the people whom the encoder learned from."""
    listed = [read_data(settings), *([read_samples(settings.against)] if settings.against else [])]
    encoder = EncoderFolder(settings.encoder).record() if settings.encoder else {}
    identity = {
        "images_fingerprint": fingerprint(each.fingerprint for each in listed),
        "bit_depth": settings.bit_depth,
        "encoder_fingerprint": encoder.get("fingerprint"),
    }
    if trained := people_with(listed[0], set(encoder.get("trained_on", "").split())):
        log.warning("The encoder learned from %d of these people, so no EER includes them.", len(trained))
    for each in listed:
        reader.require_depth(each)
    return listed, identity, trained


@dataclass(frozen=True)
class AuditedSets:
    """The usable images. Rows and subjects count on from those of `samples` into those of `against`."""

    facts: list[ImageFacts]  # of each row
    samples: Samples
    against: Samples | None = None

    @classmethod
    def read(cls, listed: list[Samples], reader: Reader) -> "AuditedSets":
        """Read every image once, and leave out those that cannot be used."""
        facts: list[ImageFacts] = []
        usable = []
        for samples in listed:
            if not samples.has_boxes and len({split_tag(path)[0] for path in samples.paths}) < len(samples):
                remedy = "Write each eye with `warp --align eye`, and audit those."
                raise EarsweepError(f"{samples.source}: lists two eyes of one photo. {remedy}")
            unusable: dict[int, str] = {}
            facts += reader.survey(samples, unusable).values()
            usable.append(require_usable(samples, unusable, reader.strict))
            warn_of_problems(usable[-1].skipped, ())
        return cls(facts, *usable)

    @property
    def both(self) -> list[Samples]:
        return [each for each in (self.samples, self.against) if each]

    def column(self, name: str) -> list[str]:
        return [cell for each in self.both for cell in each.columns[name]]

    def location(self, row: int) -> Path:
        """Return the path of a row's image. That of an archive's member leads through the archive."""
        if isinstance(file := self.joined.files[row], Path):
            return file
        own, index = self.samples, row
        if self.against and row >= len(own):
            own, index = self.against, row - len(own)
        return home_of(Path(own.source)) / clean_path(own.paths[index])

    @cached_property
    def joined(self) -> Samples:
        """All files as one set to decode, with no labels."""
        files = [file for each in self.both for file in each.files]
        names = [str(row) for row in range(len(files))]
        boxes: dict[str, list[str]] = {name: [] for name in (*BOX, FRAME)}
        for each, (name, cells) in product(self.both, boxes.items()):
            cells += each.columns[name] if each.has_boxes and name in each.columns else [""] * len(each)
        return Samples(self.samples.source, "joined", {"path": names, "subject": names, **boxes}, files)

    @cached_property
    def subjects(self) -> np.ndarray:
        """Each row's subject. One name in both sets may be two people, and so gets two numbers."""
        own = self.samples.subjects
        return np.r_[own, self.against.subjects + own.max() + 1] if self.against else own
