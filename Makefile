PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint snapshots

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: $(VENV)/.installed
	$(BIN)/python -m pytest -n auto --dist worksteal

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Rewrites the snapshots. Read `git diff snapshots` before you commit them.
snapshots: $(VENV)/.installed
	$(BIN)/python -m pytest --snapshot-update tests/test_snapshots.py tests/test_diagnostics.py \
		tests/library/test_library_snapshots.py

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[test,references,lint]"
	touch $@
