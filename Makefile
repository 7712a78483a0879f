# Each target sets up what it needs, in .venv. TORCH picks the release: make test TORCH=torch==2.13.0
PYTHON ?= python3
TORCH ?= torch
VENV ?= .venv
OUT ?= results/gpu-check
BIN := $(VENV)/bin
# One thread for each of the workers, which take a core each.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal
NATIVE_SOURCES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: build test test-tiles test-full gpu-counts sanitize lint format bench gpu-check clean

build: $(VENV)/installed
	$(BIN)/python setup.py --quiet build_ext --inplace

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile '$(TORCH)' 'setuptools>=77' pybind11 ninja
	$(BIN)/pip install --quiet --no-compile --no-build-isolation --editable '.[dev]'
	touch $@

test: build
	$(PYTEST)

# The releases of Triton whose machine code is judged, each in a folder of its own.
TRITONS := build/triton-3.6 build/triton-3.8 build/triton-3.9
build/triton-%: | $(VENV)/installed
	$(BIN)/pip install --quiet --no-compile --no-deps --target $@ 'triton==$*.*'

# The Triton compilations that the sample leaves out.
test-tiles: build $(TRITONS)
	$(PYTEST) --full -m full tests/triton/test_compilation.py

gpu-counts: build
	$(BIN)/python -m benchmarks.gpu_counts

# What depends on torch's release, with that release ahead of .venv's on the path.
test-torch-%: build build/torch-%/torch
	PYTHONPATH=$(CURDIR)/build/torch-$* $(PYTEST) tests/core tests/dropin

.PRECIOUS: build/torch-%/torch
build/torch-%/torch: | $(VENV)/installed
	$(BIN)/pip install --quiet --no-compile --target build/torch-$* 'torch==$*'

test-full: build $(TRITONS)
	$(PYTEST) --full
	$(MAKE) test-torch-2.11.0

sanitize: build
	$(BIN)/python -m tests.cpu.sanitize

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(VENV)/installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

bench: build
	$(BIN)/fastattn bench

# Downloads nothing: it builds against the packages that PYTHON has.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(STAGES) --out "$(OUT)"

clean:
	rm -rf build dist results fastattn/_plans.* fastattn/_cpu.* fastattn/_cuda*
