"""The outcome of one check. `import earsweep` loads this file, so it imports no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Check:
    """One back end in the result of `doctor`."""

    name: str
    present: bool  # whether it is installed
    ok: bool | None  # whether it passed its check; None if that was not run
    detail: str  # the measured error, the fault, or how to install it
