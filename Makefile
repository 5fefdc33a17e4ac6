PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable

.PHONY: demo test references lint snapshots

demo: $(VENV)/.installed
	$(BIN)/tiledsl demo

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n auto --dist worksteal

# Installs PyTorch, transformers and Playwright, which are large. Without them, the tests that need them skip.
references: $(VENV)/.installed-references

lint: $(VENV)/.installed-lint $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Rewrites the snapshots and the reference of ops. Read `git diff` before you commit them.
snapshots: $(VENV)/.installed-test
	$(BIN)/python -m pytest --snapshot-update tests/codegen/test_snapshots.py tests/frontend/test_diagnostics.py \
		tests/codegen/test_passes.py tests/kernels/test_library_snapshots.py tests/autodiff/test_gradient_snapshots.py
	PYTHONPATH=tests $(BIN)/python -m support.op_reference

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(INSTALL) .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(INSTALL) ".[$*]"
	touch $@ $(VENV)/.installed
