PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
DEV := .venv/ready-dev

.PHONY: run test lint wheel bench gpu

run: $(READY)
	$(BIN)/omni generate "A red cube on a white table, studio lighting." -o outputs/red-cube.png

test: $(DEV)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel: $(READY)
	.ci/wheel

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
