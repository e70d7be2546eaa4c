"""How much of a test set a model has learned from."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TrainingOverlap:
    """Counts the images of people whom the model was trained or fitted on.

    They are `left_out` of every figure, or with `--include-training` they are `included`.
    """

    left_out: int = 0
    included: int = 0

    def __add__(self, other: "TrainingOverlap") -> "TrainingOverlap":
        return TrainingOverlap(self.left_out + other.left_out, self.included + other.included)

    def notices(self) -> list[str]:
        """Say so in a sentence, if there are any."""
        images = f"{self.left_out + self.included:,} images are of people whom the model learned from"
        if self.included:
            return [f"{images}. They are included, so the figures are too good."]
        return [f"{images}, and are left out."] if self.left_out else []
