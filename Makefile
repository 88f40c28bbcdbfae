PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-fast gpu-check

install: .venv/installed

.venv/installed: setup.cfg
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e .
	touch $@

.venv/installed-dev: setup.cfg
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -e ".[dev,slurm,wandb,xlsx]"
	touch .venv/installed $@

demo: .venv/installed
	$(BIN)/cdplugin sweep demo

test: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --quiet .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 --dist worksteal

test-fast: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --quiet .
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow"

gpu-check: .venv/installed-dev
	$(BIN)/python benchmarks/gpu_check.py
