PYTHON ?= python3
BIN := .venv/bin
# DALI and CuPy have Linux wheels only. Both install, and DALI runs, without a GPU.
EXTRAS := $(if $(filter Linux,$(shell uname -s)),gpu$(shell echo ,))dask,heic,hf,onnx,dev

.PHONY: demo test test-quick lint keywords

demo: .venv/core-installed
	$(BIN)/earsweep demo

# The test processes share the cores, so their idle threads must sleep and not spin.
PYTEST := OMP_WAIT_POLICY=PASSIVE OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

test: .venv/extras-installed
	$(PYTEST)

# Every command once, and the cheap unit tests. It downloads nothing.
test-quick: .venv/extras-installed
	$(PYTEST) -m quick

# Run this after changing a settings class. A test fails until you do.
keywords: .venv/extras-installed
	$(BIN)/python tools/keywords.py | $(BIN)/ruff format - > engine/earsweep/settings/keywords.py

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
