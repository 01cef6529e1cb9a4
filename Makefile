PYTHON ?= python3
VENV ?= .venv
PIP = $(VENV)/bin/python -m pip install --quiet --constraint constraints.txt
CORE = packages/msamp-core

.PHONY: demo test matrix soak dist check-install gpu-check has-gpu

demo: $(VENV)/.core
	$(VENV)/bin/msamp demo

# Two environments at a time: installing, compiling and importing each use one core.
test: $(VENV)/.tox
	$(VENV)/bin/tox run-parallel --parallel 2 --parallel-live $(if $(ENVS),-e $(ENVS))

matrix: $(VENV)/.tox
	$(VENV)/bin/tox run -m matrix

# Each wheel is built from its sdist, which shows that the sdist is whole.
dist: $(VENV)/.tox
	rm -rf dist
	for package in packages/*; do $(VENV)/bin/python -m build --outdir dist $$package || exit; done

check-install: dist
	PYTHON=$(PYTHON) tests/check-install

soak: $(VENV)/.tox
	PYTEST_ADDOPTS='-m soak -rP --timeout 1800' $(VENV)/bin/tox run -e core,kernels,sanitize,deepspeed

# Installs and builds nothing, so it works offline, with a Python that has torch and pytest.
# Each part is stopped within 8 minutes, and can be run alone: `make gpu-check-kernels`.
GPU_TESTS = gpu-check-kernels gpu-check-collectives gpu-check-training
ON_GPU = PYTHONPATH=$(CURDIR)/$(CORE)/src:$$PYTHONPATH timeout 470 $(PYTHON)

gpu-check: $(GPU_TESTS) gpu-check-kernel-speed gpu-check-host-speed gpu-check-training-speed

$(GPU_TESTS): gpu-check-%: has-gpu
	$(ON_GPU) -m pytest tests/core/test_gpu.py -m gpu -k test_$* -rs --durations=0

gpu-check-kernel-speed: has-gpu
	$(ON_GPU) benchmarks/gpu_kernels.py

gpu-check-host-speed: has-gpu
	$(ON_GPU) benchmarks/gpu_host.py

gpu-check-training-speed: has-gpu
	$(ON_GPU) benchmarks/gpu_training.py

has-gpu:
	@$(PYTHON) -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "gpu-check needs a GPU, and a torch that was built for it")'

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.tox: | $(VENV)/bin/python
	$(PIP) 'tox>=4.30' build
	touch $@

$(VENV)/.core: constraints.txt $(wildcard csrc/*) $(CORE)/CMakeLists.txt $(CORE)/pyproject.toml | $(VENV)/bin/python
	$(PIP) torch
	$(PIP) --editable $(CORE)
	touch $@
