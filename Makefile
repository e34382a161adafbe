# Each target sets up .venv on first use.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The torch that pip installs. TORCH=torch==2.13.0 pins one.
TORCH ?= torch

.PHONY: demo test test-gpu lint soak

demo: $(VENV)/installed
	$(BIN)/pipetrain train --config demo.yaml

test: $(VENV)/installed
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal

test-gpu: $(VENV)/installed
	$(BIN)/pytest -m gpu

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(VENV)/installed
	$(BIN)/python -m tests.soak --kills 50

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[dev]'
	touch $@
