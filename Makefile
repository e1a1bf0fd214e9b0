# Each target sets up what it needs in .venv. Python 3.14 must be at $(PYTHON).
PYTHON ?= python3
BIN := .venv/bin
# The matrices are small, so further BLAS threads only spin.
test test-all test-fast: export OPENBLAS_NUM_THREADS = 1

.PHONY: demo test test-all test-fast lint format broker bench check-deploy

demo: .venv/.demo
	@$(BIN)/python -m compileall -q streamdrift
	$(BIN)/streamdrift demo

# More processes than cores, since the Kafka tests mostly wait.
test: lint
	$(BIN)/python -m compileall -q streamdrift
	$(BIN)/pytest -q --numprocesses 4 --dist worksteal -m "not extended"

test-all: lint
	$(BIN)/pytest -q --numprocesses 4 --dist worksteal

test-fast: .venv/.test
	$(BIN)/pytest -q --numprocesses 2 --dist worksteal -m "not slow and not extended"

format: .venv/.test
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

broker: .venv/.test
	$(BIN)/python -m testkit.broker

bench: .venv/.test
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.kafka.speed
	$(BIN)/python -m benchmarks.kafka.commands

check-deploy: .venv/.test
	$(BIN)/pytest -q deploy/check.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/.test: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[fast,registry,test]'
	@touch $@ .venv/.demo
