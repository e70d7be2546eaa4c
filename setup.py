"""Maps the two source roots to their packages. All other metadata is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=find_packages("engine") + find_packages("kernels"),
    package_dir={"earsweep": "engine/earsweep", "earsweep_kernels": "kernels/earsweep_kernels"},
    package_data={
        "earsweep": ["py.typed", "reporting/*.html", "locating/*.safetensors"],
        "earsweep_kernels": ["py.typed"],
    },
)
