"""How much of a test set a model has learned from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class TrainingOverlap:
    """Counts the images of people whom the model was trained or fitted on.

    They are `left_out` of every figure, or with `--include-training` they are `included`.
    """

    left_out: int = 0
    included: int = 0

    @classmethod
    def of(cls, records: Iterable[Mapping[str, Any]]) -> "TrainingOverlap":
        """Return the largest overlap among the records of runs on the same images."""
        found = (cls(**record.get("training", {})) for record in records)
        return max(found, key=lambda each: (each.included, each.left_out))

    def __add__(self, other: "TrainingOverlap") -> "TrainingOverlap":
        return TrainingOverlap(self.left_out + other.left_out, self.included + other.included)

    def notices(self, source: object = None) -> list[str]:
        """Say so in a sentence, if there are any."""
        images = f"{self.left_out + self.included:,} images are of people whom the model learned from"
        images = f"{source}: {images}" if source else images
        if self.included:
            return [f"{images}. They are included, so the figures are too good."]
        return [f"{images}, and are left out."] if self.left_out else []
