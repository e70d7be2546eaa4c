PYTHON ?= python3
BIN := .venv/bin
# DALI and CuPy have Linux wheels only. Both install, and DALI runs, without a GPU.
EXTRAS := $(if $(filter Linux,$(shell uname -s)),gpu$(shell echo ,))dask,hf,onnx,parquet,dev

.PHONY: demo test lint

demo: .venv/core-installed
	$(BIN)/earsweep demo

test: .venv/extras-installed
	$(BIN)/python -m pytest

lint: .venv/extras-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=engine:kernels $(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/core-installed: pyproject.toml setup.py | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

.venv/extras-installed: pyproject.toml setup.py | $(BIN)/pip
	$(BIN)/pip install --editable '.[$(EXTRAS)]'
	touch $@ .venv/core-installed
