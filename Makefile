# Each target sets up what it needs, in .venv. TORCH picks the release: make test TORCH=torch==2.13.0
PYTHON ?= python3
TORCH ?= torch
VENV ?= .venv
EXTRAS ?= dev
OUT ?= results/gpu-check
BIN := $(VENV)/bin
# pip compiles nothing here, so without a cache each process of the tests would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE
# One thread for each of the workers, which take a core each.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal
NATIVE_SOURCES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: build test test-tiles test-full gpu-counts sanitize lint format bench gpu-check clean
.PHONY: docs wheel test-cpu test-clang test-pythons test-compiled test-gpu-path test-oldest

build: $(VENV)/installed
	$(BIN)/python setup.py --quiet build_ext --inplace

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile '$(TORCH)' $(PINS) 'setuptools>=77' pybind11 ninja
	$(BIN)/pip install --quiet --no-compile --no-build-isolation --editable '.[$(EXTRAS)]'
	touch $@

test: build
	$(PYTEST)

# The releases of Triton whose machine code is judged, each in a folder of its own.
TRITONS := build/triton-3.6 build/triton-3.8 build/triton-3.9
build/triton-%: | $(VENV)/installed
	$(BIN)/pip install --quiet --no-compile --no-deps --target $@ 'triton==$*.*'

# The Triton compilations that the sample leaves out. TILES picks some, as pytest's -k does.
test-tiles: build $(TRITONS)
	$(PYTEST) --full -m full tests/triton/test_compilation.py -k '$(TILES)'

# Python 3.12, which ttsem needs: the PATH's if it runs, or else conda-forge's, or else uv's.
MICROMAMBA ?= $(shell command -v micromamba)
PYTHON_3_12 ?= $(CURDIR)/build/python-3.12/bin/python
GET_PYTHON_3_12 := $(if $(MICROMAMBA),\
  $(MICROMAMBA) create --quiet --yes --channel conda-forge python=3.12 --prefix,\
  $(BIN)/pip install --quiet uv && $(BIN)/uv venv --python 3.12)
$(CURDIR)/build/python-3.12/bin/python: | $(VENV)/installed
	python3.12 -m venv $(@:/bin/python=) 2>/dev/null || \
	  { rm -rf $(@:/bin/python=) && $(GET_PYTHON_3_12) $(@:/bin/python=); }

# The executor of compiled IR. It reads the IR of 3.6 too, through this Triton.
TTSEM ?= $(CURDIR)/build/ttsem
$(TTSEM)/installed: | $(PYTHON_3_12)
	$(PYTHON_3_12) -m venv --clear $(TTSEM)
	$(TTSEM)/bin/pip install --quiet --no-compile ttsem==0.1.0 triton==3.8.0
	touch $@

COMPILED := TRITON_INTERPRET=0 TTSEM=$(TTSEM) $(PYTEST) tests/compiled
test-compiled: build $(TTSEM)/installed build/triton-3.8
	PYTHONPATH=$(CURDIR)/build/triton-3.8 $(COMPILED) --full

# A sample of it under that release of Triton.
.PRECIOUS: build/triton-%
test-compiled-%: build $(TTSEM)/installed build/triton-%
	PYTHONPATH=$(CURDIR)/build/triton-$* $(COMPILED)

gpu-counts: build
	$(BIN)/python -m benchmarks.gpu_counts

# What depends on torch's release, with that release ahead of .venv's on the path.
test-torch-%: build build/torch-%/torch
	PYTHONPATH=$(CURDIR)/build/torch-$* $(PYTEST) tests/core tests/dropin tests/flex/test_interface.py

.PRECIOUS: build/torch-%/torch
build/torch-%/torch: | $(VENV)/installed
	$(BIN)/pip install --quiet --no-compile --target build/torch-$* 'torch==$*'

test-full: build $(TRITONS)
	$(PYTEST) --full
	$(MAKE) test-torch-2.11.0 test-compiled test-oldest

# The CPU kernels on this processor, and the code that leads to them.
CPU_TESTS ?= tests/conformance tests/core tests/cpu tests/flex tests/layers tests/test_install.py \
  tests/hf/test_fused.py tests/hf/test_speculation.py
test-cpu: build
	$(PYTEST) $(CPU_TESTS) -k 'not (triton or cuda or simulated or qemu)'

# Runs make in a copy of the checkout, build/$(1), which leaves the extensions here alone.
define test_copy
	mkdir -p build/$(1)
	find build/$(1) -mindepth 1 -maxdepth 1 ! -name build ! -name .venv -exec rm -r {} +
	git ls-files -z --cached --others --exclude-standard | \
	  tar --null --ignore-failed-read -T - -cf - | tar -C build/$(1) -xf -
	FASTATTN_BUILD_CUDA=0 PYTHONPATH=$(CURDIR)/build/$(1) $(MAKE) -C build/$(1)
endef

CLANG ?= clang++
test-clang: $(VENV)/installed
	$(call test_copy,clang) test-cpu VENV=$(abspath $(VENV)) CXX=$(CLANG) LDCXXSHARED='$(CLANG) -shared'

# Each needs that Python on the PATH, and gets its own .venv and torch.
test-pythons: test-python-3.10 test-python-3.14
test-python-%:
	$(call test_copy,python-$*) test-cpu VENV=.venv PYTHON=python$* EXTRAS=test

# The code that leads to the GPU kernels, their compiled IR and the emulator, with the main job.
GPU_PATH_TESTS := tests/choice tests/conformance/test_fields.py tests/conformance/test_cases.py \
  tests/cuda/test_backend.py tests/triton tests/hf/test_continuous_batch.py
test-gpu-path: build $(TTSEM)/installed
	$(PYTEST) $(GPU_PATH_TESTS) -k 'not (cpu- or reference or sm75)'
	$(PYTEST) --full tests/cuda/test_pretrained.py
	$(COMPILED) --full -m 'hub or not full'

# The same under the oldest releases that we support, which bring Triton 3.6.
test-oldest: $(TTSEM)/installed
	$(call test_copy,oldest) test-gpu-path VENV=.venv PYTHON=$(PYTHON_3_12) EXTRAS=test \
	  TORCH='torch==2.11.*' PINS="'transformers==5.17.*'" TTSEM=$(TTSEM) PYTHON_3_12=$(PYTHON_3_12)

# For Linux. With micromamba it is built against glibc 2.28, as torch is, and holds what it needs of
# libstdc++. Without, it needs libraries as new as this machine's. Its file name tells which.
ifneq ($(MICROMAMBA),)
WHEEL_CXX := $(CURDIR)/build/gcc/bin/$(shell uname -m)-conda-linux-gnu-g++
CONDA_PLATFORM := linux-$(patsubst x86_64,64,$(shell uname -m))
wheel: export CXX := $(WHEEL_CXX)
wheel: export LDCXXSHARED := $(WHEEL_CXX) -shared -static-libstdc++ -Wl,--exclude-libs,ALL
wheel: | $(WHEEL_CXX)
$(WHEEL_CXX):
	$(MICROMAMBA) create --quiet --yes --prefix $(CURDIR)/build/gcc --channel conda-forge \
	  gxx_$(CONDA_PLATFORM)=14 sysroot_$(CONDA_PLATFORM)=2.28
endif

# The linker records folders of this machine as places to look for libraries, so they are removed.
wheel: $(VENV)/installed
	rm -rf build/wheel
	FASTATTN_BUILD_CUDA=0 $(BIN)/python -m build --outdir build/wheel
	$(BIN)/python -m wheel unpack --dest build/wheel build/wheel/*.whl
	$(BIN)/patchelf --remove-rpath build/wheel/*/fastattn/*.so
	$(BIN)/python -m wheel pack --dest-dir build/wheel build/wheel/*/
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --strip --wheel-dir dist build/wheel/*.whl
	cp build/wheel/*.tar.gz dist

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

docs: $(VENV)/installed
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m mkdocs build

bench: build
	$(BIN)/fastattn bench

# Downloads nothing: it builds against the packages that PYTHON has.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(STAGES) --out "$(OUT)"

clean:
	rm -rf build dist results fastattn/_plans.* fastattn/_cpu.* fastattn/_cuda*
