"""The release, and the versions of the libraries that a result depends on."""

import platform
from importlib import metadata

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
