PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-optuna4 lint

# Options go in ARGS, as in: make demo ARGS="--data images.npz --compare"
demo: $(VENV)/.plain
	$(BIN)/nas-surrogate demo $(ARGS)

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

# The adapter's tests again, with the last Optuna 4 in front of the installed one.
test-optuna4: $(VENV)/.dev
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/optuna4 "optuna<5"
	OMP_NUM_THREADS=1 PYTHONPATH=$(VENV)/optuna4 $(BIN)/pytest \
		tests/optuna tests/replay tests/cli/test_replay.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pip check

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.plain: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e ".[dev]"
	touch $@ $(VENV)/.plain
