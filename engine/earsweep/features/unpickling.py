"""Load what `torch.save` wrote, with the values that training scripts keep beside the weights.

torch's restricted unpickler does the work. No class that a file names is ever called, not even NumPy's, whose
constructors can be made to read any address. Each name gets a stand-in from this file.
"""

from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import serialization

from earsweep.core.caller import Override


class _Ignored:
    """A value of which nothing is needed."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code  # the byte order

    def numbers(self, data: bytes) -> np.ndarray:
        """Decode flat values. Text and objects give none."""
        return np.frombuffer(data, self.code) if data and self.code[1] in "biuf" else np.empty(0)


class _Array:
    values = np.empty(0)

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, dtype, _, data = state
        self.values = dtype.numbers(data)

    def tolist(self) -> list[float]:
        return self.values.tolist()


class Attributes:
    """The arguments of a script."""


def _scalar(dtype: _Dtype, data: bytes) -> float | None:
    return next(iter(dtype.numbers(data).tolist()), None)


_STAND_INS: dict[Any, list[str]] = {
    _Dtype: ["numpy.dtype"],
    _scalar: ["numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"],
    _Array: ["numpy.ndarray", "numpy.core.multiarray._reconstruct", "numpy._core.multiarray._reconstruct"],
    Attributes: ["argparse.Namespace", "types.SimpleNamespace"],
    OrderedDict: [
        "easydict.EasyDict",
        "yacs.config.CfgNode",
        "pytorch_lightning.utilities.parsing.AttributeDict",
        "lightning_fabric.utilities.data.AttributeDict",
        "lightning.fabric.utilities.data.AttributeDict",
    ],
    lambda *_: {}: ["collections.defaultdict"],
    lambda *_: []: ["collections.deque", "builtins.bytes"],
    _Ignored: [
        *(f"builtins.{name}" for name in ("dict", "list", "int", "float", "range", "slice", "frozenset")),
        *(f"datetime.{name}" for name in ("date", "datetime", "timedelta", "timezone")),
        *(
            f"{module}.{pure}{system}Path"
            for module in ("pathlib", "pathlib._local")
            for pure in ("", "Pure")
            for system in ("Posix", "Windows")
        ),
        "torch.torch_version.TorchVersion",
    ],
}
_ALLOWED = {(stand_in, name) for stand_in, names in _STAND_INS.items() for name in names}


def _allow_only(allowed: set[Any]) -> None:
    serialization.clear_safe_globals()
    serialization.add_safe_globals([*allowed])


# What the caller has allowed for its own files could run code, or clash with a stand-in.
_OUR_GLOBALS = Override[set[Any]](
    lambda: {*serialization.get_safe_globals()}, _allow_only, lambda _: _ALLOWED
)


def unpickle(path: Path) -> Any:
    """Load a file onto the CPU. Raise if it names a class that is neither torch's nor has a stand-in."""
    with _OUR_GLOBALS:
        return torch.load(path, map_location="cpu", weights_only=True)
