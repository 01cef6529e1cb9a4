PYTHON ?= python3
VENV ?= .venv
PIP = $(VENV)/bin/python -m pip install --quiet --constraint constraints.txt
CORE = packages/msamp-core

.PHONY: demo test matrix soak dist check-install gpu-check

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
	PYTEST_ADDOPTS='-m soak -rP --timeout 1800' $(VENV)/bin/tox run -e core,kernels,sanitize,deepspeed,megatron

# Installs and builds nothing, so it works offline, with a Python that has torch and pytest.
gpu-check:
	$(PYTHON) tests/gpu_check.py $(if $(RESULTS),--results '$(RESULTS)') $(STAGES)

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.tox: | $(VENV)/bin/python
	$(PIP) 'tox>=4.30' build
	touch $@

$(VENV)/.core: constraints.txt $(wildcard csrc/*) $(CORE)/CMakeLists.txt $(CORE)/pyproject.toml | $(VENV)/bin/python
	$(PIP) torch
	$(PIP) --editable $(CORE)
	touch $@
