PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
DEV := .venv/ready-dev

.PHONY: run test lint bench gpu

run: $(READY)
	$(BIN)/omni generate "A red cube on a white table, studio lighting." -o outputs/red-cube.png

test: $(DEV)
	$(BIN)/pytest

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(DEV)
	$(BIN)/python -m benchmarks

gpu: $(DEV)
	$(BIN)/python -m benchmarks.gpu

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

$(DEV): $(READY)
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	touch $@
