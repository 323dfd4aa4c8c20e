PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check

.PHONY: try test test-slurm-24.11 lint format bench soak lab-up lab-down lock

try: .venv/.runtime ## Run the bundled example, with nothing else set up
	$(BIN)/runferry try

test: .venv/.dev ## The tests; with the lab up, those that need it too
	BIN=$(BIN) tests/run.sh

test-slurm-24.11: .venv/.dev ## The Slurm tests on a lab of that release, which it starts and stops. Debian 12, as root
	tests/lab/slurm-24.11.sh up
	trap 'tests/lab/slurm-24.11.sh down' EXIT; \
		tests/lab/slurm-24.11.sh run $(BIN)/pytest -q -m slurm tests/targets tests/daemon/test_same_verdict.py \
		tests/operator/test_keep_alive.py

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m tests.support.shell_lint

format: .venv/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

lab-up: ## Real Slurm, sshd, Kubernetes, S3 and a registry, on loopback. Debian 12, as root
	tests/lab/lab.sh up

lab-down:
	tests/lab/lab.sh down

bench: .venv/.bench ## The figures of docs/performance.md. Needs the lab
	$(BIN)/python -m bench

soak: .venv/.bench ## 10,000 simulated storms, then one on the lab's real parts
	$(BIN)/python -m tests.support.simulation.storm 1 10000
	$(BIN)/python -m bench.soak

lock: ## Needs uv
	uv pip compile --quiet --universal --python-version 3.11 --no-header pyproject.toml -o requirements/runtime.txt
	for extra in dev bench; do uv pip compile --quiet --universal --python-version 3.11 --no-header pyproject.toml \
		--extra $$extra -c requirements/runtime.txt -o requirements/$$extra.txt || exit; done

.venv/.runtime: requirements/runtime.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "runferry needs Python 3.11 or newer: make PYTHON=python3.11")'
	@echo "Installing runferry into .venv"
	@test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@$(PIP) -r requirements/runtime.txt
	@$(PIP) --no-deps -e .
	@touch $@

.venv/.dev .venv/.bench: .venv/.%: requirements/%.txt .venv/.runtime
	@echo "Installing $< into .venv"
	@$(PIP) -r $<
	@touch $@
