PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
PEERS := $(VENV)/.peers-installed
CLUSTER := $(VENV)/.cluster-installed

.PHONY: install demo test test-slow test-cluster test-gpu test-install lint format bench bench-engine bench-gpu rehearsal chaos simulate

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(PEERS): $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	touch $@

$(CLUSTER): $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[ray,dynamo]'
	touch $@

demo: $(READY)
	$(BIN)/stagepipe generate demo "a red circle moving left" --seed 1 -o demo.mp4

test: $(READY)
	$(BIN)/pytest -m 'not gpu and not install and not slow and not cluster' --numprocesses 2 --dist loadfile

test-slow: $(READY)
	$(BIN)/pytest -m slow --numprocesses 2 --dist loadfile

test-cluster: $(CLUSTER)
	$(BIN)/pytest -m cluster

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

bench: $(PEERS)
	$(BIN)/python -m scripts.bench

bench-engine: $(READY)
	$(BIN)/python -m scripts.bench scaling scheduler store planner

# It downloads nothing, so it has only the peers that are already installed.
bench-gpu: $(READY)
	$(BIN)/python -m scripts.bench --device cuda handoff overhead busy demo decoder_memory full_size

rehearsal: $(READY)
	$(BIN)/python scripts/rehearsal.py

chaos: $(READY)
	$(BIN)/python scripts/chaos.py

simulate: $(READY)
	$(BIN)/python -m tests.scheduler.simulator --seeds 10000
