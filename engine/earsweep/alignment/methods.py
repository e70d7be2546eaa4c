"""The class of each `--align` method."""

from earsweep.alignment.base import Alignment


def alignment_class(name: str | None) -> type[Alignment]:
    if name in (None, "resize"):
        return Alignment
    from earsweep.alignment.eye import EyeCrop
    from earsweep.alignment.masking import AxisFan, Fan, Mask  # these take OpenCV, which is slow to import

    classes: dict[str | None, type[Alignment]] = {
        "eye": EyeCrop,
        "mask": Mask,
        "fan": Fan,
        "axis-fan": AxisFan,
    }
    return classes[name]
