PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: install demo test test-gpu test-install lint format bench chaos simulate

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/stagepipe generate demo "a red circle moving left" --seed 1 -o demo.mp4

test: $(READY)
	$(BIN)/pytest -m 'not gpu and not install' --numprocesses 2 --dist loadfile

test-gpu: $(READY)
	$(BIN)/pytest -m gpu

test-install: $(READY)
	$(BIN)/pytest -m install

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .

bench: $(READY)
	$(BIN)/python scripts/bench_handoff.py
	$(BIN)/python scripts/bench_store.py
	$(BIN)/python scripts/bench_scaling.py
	$(BIN)/python scripts/bench_scheduler.py
	$(BIN)/python scripts/bench_planner.py

chaos: $(READY)
	$(BIN)/python scripts/chaos.py

simulate: $(READY)
	$(BIN)/python -m tests.scheduler.simulator --seeds 10000
