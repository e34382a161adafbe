# Each target sets up .venv on first use.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The torch that pip installs. TORCH=torch==2.13.0 pins one.
TORCH ?= torch
# A file of versions that pip must keep to. CI gives .ci/constraints.txt.
CONSTRAINTS ?=

.PHONY: demo test test-quick test-slow test-newest test-real test-install test-cluster test-gpu \
	gpu-report gpu-counts lint soak constraints

demo: $(VENV)/installed
	$(BIN)/pipetrain train --config demo.yaml

test: $(VENV)/installed
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal -m 'not slow'

test-quick: $(VENV)/installed
	$(BIN)/pytest -q -n auto --maxprocesses 8 --dist worksteal -m 'not slow' \
		tests/operators tests/models tests/planning tests/config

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

test-cluster: $(VENV)/installed
	$(BIN)/pytest -v tests/cluster

test-gpu: $(VENV)/installed
	$(BIN)/pytest -m gpu

gpu-report: $(VENV)/installed
	$(BIN)/python benchmarks/gpu_report.py

gpu-counts: $(VENV)/installed
	$(BIN)/python benchmarks/gpu_counts.py

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(VENV)/installed
	$(BIN)/python -m tests.soak --kills 200

# Pins what CI installs. Existing pins stay where they can; delete the file first to renew them all.
constraints:
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install --quiet --upgrade uv
	echo 'torch==2.13.0' | .venv-uv/bin/uv pip compile pyproject.toml - --extra dev --quiet \
		--universal --python-version 3.11 --no-annotate \
		--custom-compile-command 'make constraints' --output-file .ci/constraints.txt

$(VENV)/installed: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(CONSTRAINTS:%=--constraint %) '$(TORCH)' --editable '.[dev]'
	touch $@
