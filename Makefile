PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

# Tests start hundreds of processes, and each would compile the source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: up test test-real drill bench lint format lock generate k3d-up k3d-down

# Options of `fnplane up` go in ARGS: make up ARGS="--port 9000"
up: $(VENV)/.runtime
	exec $(BIN)/fnplane up --demo $(ARGS)

test: lint
	$(BIN)/pytest -n 4 --dist worksteal -m "not real and not slow"

# Installs the servers, engines and tools on first use, for which it needs root, JDK 17, mvn, go and micromamba.
test-real: $(VENV)/.development
	$(BIN)/python -m tests.support.servers
	$(BIN)/pytest -n 3 --dist loadgroup --no-loadscope-reorder -m "real or slow" --durations=20

# Needs root, what test-real needs, and a machine that is doing nothing else.
SEEDS ?= 1
drill: $(VENV)/.development
	$(BIN)/python -m tests.system.drill $(SEEDS) $(ARGS)

# Needs wrk, nginx and go, and a machine that is doing nothing else.
bench: $(VENV)/.development
	$(BIN)/python -m benchmarks.startup
	$(BIN)/python -m benchmarks.redeploy
	$(BIN)/python -m benchmarks.pool
	$(BIN)/python -m benchmarks.calls $(ARGS)
	$(BIN)/python -m benchmarks.cold
	$(BIN)/python -m benchmarks.stalls
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.soak

# Needs Docker, k3d, kubectl and helm. COMPUTE=N makes N compute clusters, and 0 puts both planes on one.
k3d-up: $(VENV)/.runtime
	PATH="$(CURDIR)/$(BIN):$$PATH" helm/k3d/k3d.sh up

k3d-down:
	helm/k3d/k3d.sh down

# The schemas of the charts and of fnplane.yaml, the dashboards, and the manual's generated reference pages.
generate: $(VENV)/.development
	$(BIN)/python -m helm.generate
	$(BIN)/python -m docs.generate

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

# Fetches the pinned uv with pip, and runs it with the index and certificate settings of both.
INSTALL := $(BIN)/python scripts/run_uv.py pip install --quiet

$(VENV)/.runtime: pyproject.toml requirements.txt | $(BIN)/pip
	$(INSTALL) --requirements requirements.txt --editable .
	touch $@

$(VENV)/.development: requirements-dev.txt $(VENV)/.runtime
	$(INSTALL) --requirements requirements-dev.txt
	touch $@
