PYTHON ?= python3
BIN := .venv/bin
# DALI and CuPy have Linux wheels only. Both install, and DALI runs, without a GPU.
EXTRAS := $(if $(filter Linux,$(shell uname -s)),gpu$(shell echo ,))dask,heic,hf,onnx,dev,docs

.PHONY: demo test test-quick test-oldest-transformers lint keywords docs wheels

demo: .venv/core-installed
	$(BIN)/earsweep demo

# The test processes share the cores, so their idle threads must sleep and not spin.
PYTEST := OMP_WAIT_POLICY=PASSIVE OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal

test: .venv/extras-installed
	$(PYTEST)

# Every command once, and the cheap unit tests. It downloads nothing.
test-quick: .venv/extras-installed
	$(PYTEST) -m quick

# tests/formats/make_transformers.py writes its archives under this version too.
OLDEST := .venv/oldest-transformers
test-oldest-transformers: .venv/extras-installed
	$(BIN)/pip install --upgrade --no-deps --target $(OLDEST) transformers==5.0.0 'huggingface_hub>=1.3,<2' \
		'tokenizers>=0.22,<=0.23.0' 'kernels>=0.10.2,<0.11' httpx httpcore h11 certifi
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(OLDEST) $(BIN)/python -m pytest tests/features/test_transformers.py

# A broken link or anchor fails the build.
docs: .venv/extras-installed
	$(BIN)/mkdocs build --strict

# Zarr and kornia, for bench/gpu_check on an offline machine that lacks them.
wheels: | $(BIN)/pip
	$(BIN)/pip download --no-deps --only-binary=:all: --python-version 3.12 -d .whl \
		zarr==3.1.6 numcodecs donfig google-crc32c kornia kornia-rs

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

# A test compares with bob.measure. It pins NumPy 1, but runs on NumPy 2 and needs nothing else.
.venv/extras-installed: pyproject.toml setup.py | $(BIN)/pip
	$(BIN)/pip install --editable '.[$(EXTRAS)]'
	$(BIN)/pip install --no-deps bob.measure==6.1.1
	touch $@ .venv/core-installed
