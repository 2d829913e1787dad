PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: up test test-real bench lint format lock

# Options of `fnplane up` go in ARGS: make up ARGS="--port 9000"
up: $(VENV)/.runtime
	exec $(BIN)/fnplane up --demo $(ARGS)

test: lint
	$(BIN)/pytest -n 3 -m "not real"

# Installs Cassandra, NATS, Prometheus and Vault on first use, for which it needs JDK 17, mvn, go and micromamba.
test-real: $(VENV)/.development
	$(BIN)/python -m tests.servers
	$(BIN)/pytest -m real

# Needs wrk, nginx and go, and a machine that is doing nothing else.
bench: $(VENV)/.development
	$(BIN)/python -m benchmarks.startup
	$(BIN)/python -m benchmarks.calls $(ARGS)

lint: $(VENV)/.development
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.development
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

# Pins what pyproject.toml names. Versions already pinned stay, unless ARGS=--upgrade.
COMPILE := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate $(ARGS)
lock: $(VENV)/.development
	$(COMPILE) pyproject.toml -o requirements.txt
	$(COMPILE) --group dev --constraints requirements.txt -o requirements-dev.txt

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runtime: pyproject.toml requirements.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --requirement requirements.txt --editable .
	touch $@

$(VENV)/.development: requirements-dev.txt $(VENV)/.runtime
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	touch $@
