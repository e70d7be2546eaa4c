"""The table of `--align` methods. It does not import torch, so that `--help` can list them."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from earsweep.alignment.base import Alignment

# name -> `module.Class` in this package
METHODS = {
    "resize": "base.Alignment",
    "eye": "eye.EyeCrop",
    "mask": "masking.Mask",
    "fan": "masking.Fan",
    "axis-fan": "masking.AxisFan",
}
FANS = ("fan", "axis-fan")


def alignment_class(name: str | None) -> type["Alignment"]:
    module, _, kind = METHODS[name or "resize"].partition(".")
    return getattr(import_module(f"earsweep.alignment.{module}"), kind)
