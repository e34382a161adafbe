# Each target sets up .venv on first use.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The torch that pip installs. TORCH=torch==2.13.0 pins one.
TORCH ?= torch

.PHONY: demo test test-slow test-newest test-real test-install test-gpu gpu-report lint soak

demo: $(VENV)/installed
	$(BIN)/pipetrain train --config demo.yaml

test: $(VENV)/installed
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal -m 'not slow'

test-slow: $(VENV)/installed
	$(BIN)/pytest -q -n auto --maxprocesses 8 -m slow

# In an environment of its own, brought up to date each time.
test-newest:
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/pip install --quiet --upgrade --upgrade-strategy eager --editable '.[dev]'
	.venv-newest/bin/python -c 'import sys, torch; print("torch", torch.__version__, "on", sys.version)'
	.venv-newest/bin/pytest -q -n auto --maxprocesses 8 --dist worksteal

test-real: $(VENV)/installed
	$(BIN)/pytest -q -s tests/real

test-install: $(VENV)/installed
	TORCH='$(TORCH)' $(BIN)/pytest -q tests/installed

test-gpu: $(VENV)/installed
	$(BIN)/pytest -m gpu

gpu-report: $(VENV)/installed
	$(BIN)/python benchmarks/gpu_report.py

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(VENV)/installed
	$(BIN)/python -m tests.soak --kills 200

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[dev]'
	touch $@
