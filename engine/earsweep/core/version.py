"""The release, and the versions of the libraries that a result depends on."""

import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path

VERSION = "0.1.0"

LIBRARIES = (
    *("torch", "timm", "transformers", "numpy", "pillow", "zarr", "kornia", "opencv-python-headless"),
    *("numba", "scikit-learn", "triton", "cupy-cuda13x", "cupy-cuda12x"),
    *("nvidia-dali-cuda130", "nvidia-dali-cuda120"),
)


def versions() -> dict[str, str]:
    """Return the versions of earsweep, Python and the installed libraries, without importing them."""
    found = {"earsweep": VERSION, "python": platform.python_version()}
    for name in LIBRARIES:
        for distribution in metadata.distributions(name=name):
            found.setdefault(name, distribution.version)
    return found


def source_commit() -> str | None:
    """Return the commit of the checkout that earsweep runs from, if it does, with `-dirty` for changes."""
    sources = Path(__file__).resolve().parents[2]
    if sources.name == "engine" and (sources.parent / ".git").exists():
        command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
        with suppress(OSError, subprocess.SubprocessError):
            return subprocess.check_output(command, cwd=sources, stderr=subprocess.DEVNULL, text=True).strip()
    return None
