"""The class of each `--align` method."""

from earsweep.alignment.base import Alignment
from earsweep.alignment.eye import EyeCrop
from earsweep.alignment.masking import AxisFan, Fan, Mask


def alignment_class(name: str | None) -> type[Alignment]:
    classes = {"resize": Alignment, "eye": EyeCrop, "mask": Mask, "fan": Fan, "axis-fan": AxisFan}
    return classes[name or "resize"]
