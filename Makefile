# Each target sets up what it needs.
PYTHON ?= python3.15
VENV ?= .venv
BIN := $(VENV)/bin
PEERS := .venv-peers
PYTEST := $(BIN)/pytest -n auto --maxprocesses 8 --dist loadfile
# On a machine with an NVIDIA driver, benchmarks install the GPU builds.
CUDA ?= $(if $(shell command -v nvidia-smi),cuda13)

.PHONY: demo test test-slow notebooks docs bench gpu-check

demo: $(VENV)/.plot
	$(BIN)/python -m gpjax_lite.examples.demo

test: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/ty check --python $(VENV) gpjax_lite
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.test
	$(PYTEST) -m slow

notebooks: $(VENV)/.docs
	$(BIN)/jupyter execute notebooks/*.ipynb

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

# CASES selects by the start of a name, e.g. CASES='gradient "many m3"'.
bench: $(VENV)/.$(or $(CUDA),plot) $(VENV)/.sklearn $(PEERS)/.installed
	$(BIN)/python -m bench $(CASES) --peers $(PEERS)/bin/python

# Installs nothing, so that it runs without a network: PYTHON must have JAX, equinox and optax.
gpu-check:
	$(PYTHON) -m bench.gpu_check

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

# A peer that fails to install is reported as absent.
$(PEERS)/.installed: bench/peers.txt
	$(PYTHON) -m venv $(PEERS)
	-xargs -n 1 $(PEERS)/bin/python -m pip install --quiet $(CUDA:%="jax[%]") < $<
	touch $@
