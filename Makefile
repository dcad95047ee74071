PYTHON ?= python3
VENV ?= .venv
CLIENTS ?= $(VENV)/clients
SEEDS ?= 10000
BIN := $(VENV)/bin
RUNNABLE := $(VENV)/.runtime-installed
READY := $(VENV)/.installed
PEERS := $(VENV)/.peers-installed
CLUSTER := $(VENV)/.cluster-installed

# Tests start hundreds of processes, and each would otherwise compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow test-cluster test-clients test-fp8 test-gpu test-install lint format bench bench-engine bench-gpu ledger rehearsal chaos chaos-servers test-shared simulate front-door
.PHONY: wheels offline-test offline-compare offline-bench offline-rehearsal

install: $(READY)

$(RUNNABLE): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(READY): $(RUNNABLE)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(PEERS): $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	touch $@

$(CLUSTER): $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[ray,dynamo]'
	touch $@

demo: $(RUNNABLE)
	$(BIN)/stagepipe generate demo "a red circle moving left" --seed 1 -o demo.mp4

# Tests wait on servers for a third of their time, so three of them keep two cores busy.
test: $(READY)
	$(BIN)/pytest -m 'not gpu and not install and not slow and not cluster and not clients' --numprocesses 3 --dist loadfile

test-slow: $(READY)
	$(BIN)/pytest -m slow --numprocesses 2 --dist loadfile

# The tests of stored jobs again, with every server on PostgreSQL and S3 in place of SQLite and a folder.
test-shared: $(READY)
	STAGEPIPE_TEST_STORE=shared $(BIN)/pytest -m 'not slow' --numprocesses 2 --dist loadfile \
		tests/service $(addprefix tests/gateway/test_,videos.py events.py video_variants.py images_and_chat.py jobs.py)

test-cluster: $(CLUSTER)
	$(BIN)/pytest -m cluster

# The clients bring many packages of their own, so they are installed apart from ours. They need Node.js 20 or later.
$(CLIENTS)/.installed: tests/clients/requirements.txt tests/clients/package.json
	$(PYTHON) -m venv $(CLIENTS)
	$(CLIENTS)/bin/pip install --quiet --requirement tests/clients/requirements.txt
	cp tests/clients/package.json $(CLIENTS)
	cd $(CLIENTS) && npm install --silent --no-audit --no-fund --no-update-notifier --ignore-scripts
	touch $@

test-clients: $(READY) $(CLIENTS)/.installed
	STAGEPIPE_TEST_CLIENTS=$(abspath $(CLIENTS)) $(BIN)/pytest -m clients tests/clients

# Diffusers imports torchao wherever it finds it, which would slow every other test's start. So it gets a folder of its own.
test-fp8: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps --upgrade --target $(VENV)/fp8 torchao
	PYTHONPATH=$(VENV)/fp8 $(BIN)/pytest tests/gpu/test_fp8_matmul.py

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
	$(BIN)/python -m scripts.bench scaling scheduler store shared_store planner

# It downloads nothing, so it has only the peers that are already installed.
bench-gpu: $(READY)
	$(BIN)/python -m scripts.bench --device cuda handoff overhead busy demo decoder_memory vae mp4 full_size

ledger: $(READY)
	$(BIN)/python -m scripts.ledger

rehearsal: $(READY)
	$(BIN)/python scripts/rehearsal.py --device auto --no-compare $(ARGS)

chaos: $(READY)
	$(BIN)/python scripts/chaos.py

chaos-servers: $(READY)
	$(BIN)/python scripts/chaos_servers.py faults
	$(BIN)/python scripts/chaos_servers.py rollout --rounds 2

front-door: $(READY)
	$(BIN)/python scripts/front_door.py

simulate: $(READY)
	$(BIN)/python -m tests.scheduler.simulator --seeds $(SEEDS)

# For a GPU host that has torch but no package index: see docs/architecture.md. `wheels` runs where there is an index.
WHEELS ?= .wheels
REPORTS ?= reports
SITE := .offline
HOST_PYTHON_VERSION ?= 3.12
HOST_PLATFORMS ?= manylinux_2_28_x86_64 manylinux_2_27_x86_64 manylinux_2_26_x86_64 manylinux2014_x86_64
# An interrupt lets a run write its JSON and end its servers before nine minutes are over.
LIMIT_S ?= 500
LIMIT := timeout --foreground --signal INT --kill-after 15
OFFLINE_PIP = $(PYTHON) -m pip install --quiet --no-index --no-deps --no-compile --target $(SITE)
# Workers run with -P, so they find the checkout and the wheels only through PYTHONPATH. Bytecode is written as
# modules are first imported, or every worker would compile Diffusers again.
OFFLINE = PYTHONPATH="$(CURDIR):$(abspath $(SITE))" PYTHONUNBUFFERED=1 PYTHONDONTWRITEBYTECODE= HF_HUB_OFFLINE=1

wheels:
	rm -f $(WHEELS)/*.whl
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --python-version $(HOST_PYTHON_VERSION) \
		$(addprefix --platform ,$(HOST_PLATFORMS)) --constraint constraints.txt \
		--requirement scripts/offline-wheels.txt --dest $(WHEELS)

$(SITE)/.installed: pyproject.toml $(wildcard $(WHEELS)/*.whl)
	$(if $(wildcard $(WHEELS)/*.whl),,$(error $(WHEELS) holds no wheels; run `make wheels` where there is a package index))
	rm -rf $(SITE)
	$(OFFLINE_PIP) $(WHEELS)/*.whl
	$(OFFLINE) $(OFFLINE_PIP) --upgrade --no-build-isolation --editable .
	touch $@

$(REPORTS):
	mkdir -p $@

# The tests run even if the self-test fails.
offline-test: $(SITE)/.installed | $(REPORTS)
	began=$$(date +%s); \
	$(OFFLINE) $(LIMIT) $$(($(LIMIT_S) / 2)) $(PYTHON) -m stagepipe selftest --json > $(REPORTS)/selftest.json; status=$$?; \
	$(OFFLINE) $(LIMIT) $$((began + $(LIMIT_S) - $$(date +%s))) \
		$(PYTHON) -m scripts.gpu_tests --json $(REPORTS)/tests.json $(ARGS) && exit $$status

offline-compare: $(SITE)/.installed | $(REPORTS)
	$(OFFLINE) $(LIMIT) $(LIMIT_S) $(PYTHON) scripts/rehearsal.py --device auto --no-sdk --stored-as bfloat16 \
		--json $(REPORTS)/compare.json $(ARGS)

offline-bench: $(SITE)/.installed | $(REPORTS)
	$(OFFLINE) $(LIMIT) $(LIMIT_S) $(PYTHON) -m scripts.bench --device auto --json $(REPORTS)/bench.json \
		$(or $(ARGS),handoff demo busy overhead decoder_memory)

offline-rehearsal: $(SITE)/.installed | $(REPORTS)
	$(OFFLINE) $(LIMIT) $(LIMIT_S) $(PYTHON) scripts/rehearsal.py --device auto --no-compare --output $(REPORTS)/rehearsal.mp4 \
		--json $(REPORTS)/rehearsal.json $(ARGS)
