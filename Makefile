PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
DEV := .venv/ready-dev
KERNEL_SOURCES := $(wildcard kernels/omni_kernels/cpu/*.h kernels/omni_kernels/cpu/*.cpp)

# A GPU machine with no network has torch and its usual companions. `make gpu-wheels` gathers the rest for it.
CARRIED := diffusers av tyro docstring-parser typeguard pydantic pydantic-core annotated-types typing-extensions \
	typing-inspection requests urllib3 llguidance chardet charset-normalizer
GPU_PYTHON_VERSION ?= 3.12
# Unpacked and compressed together, the wheels take two thirds of the room.
PACKED := .whl/site.tar.xz
SITE := build/gpu-site
ifneq ($(and $(wildcard $(PACKED)),$(shell $(PYTHON) -c "import importlib.util as u; print(u.find_spec('torch') or '')")),)
GPU_READY := $(SITE)/ready
GPU_PYTHON := PYTHONPATH=$(SITE):.:kernels:models $(PYTHON)
else
GPU_READY := $(DEV)
GPU_PYTHON := $(BIN)/python
endif

# vLLM-Omni is unpacked outside the environment, because it asks for other versions of our dependencies.
PEER_SITE ?= build/vllm-omni

PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
QUICK := tests/release tests/spec tests/kv tests/media tests/diffusion tests/kernels/test_torch.py \
	tests/kernels/test_dispatch.py tests/kernels/test_native.py \
	$(wildcard tests/cosmos3/modes/test_*_parity.py) tests/cosmos3/conditioning/test_edits.py \
	tests/cosmos3/modes/test_image.py tests/cosmos3/modes/test_video.py tests/cosmos3/modes/test_action.py \
	tests/text/test_vision.py tests/apps/cli/test_generate.py tests/apps/batch/test_run.py \
	tests/apps/server/routes/test_text.py

.PHONY: run test test-quick lint docs wheel bench bench-vllm-omni gpu gpu-dry gpu-wheels

run: $(READY)
	$(BIN)/omni generate "A red cube on a white table, studio lighting." --seed 0 -o outputs/red-cube.png

test: $(DEV)
	$(PYTEST)

test-quick: $(DEV)
	$(PYTEST) $(QUICK)

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(KERNEL_SOURCES) $(wildcard benchmarks/*.cpp tests/kernels/*.h)
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(DEV)
	$(BIN)/python -m docgen
	$(BIN)/mkdocs build --strict

wheel: $(READY)
	.ci/wheel

bench: $(DEV)
	$(BIN)/python -m benchmarks

bench-vllm-omni: $(DEV) $(PEER_SITE)/ready
	$(BIN)/python -m benchmarks.vllm_omni --site $(PEER_SITE) $(ARGS)

gpu: $(GPU_READY)
	$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

gpu-dry: $(GPU_READY)
	$(GPU_PYTHON) -m benchmarks.gpu --dry $(ARGS)

gpu-wheels:
	rm -rf .whl $(SITE)
	$(PYTHON) -m pip install --quiet --target $(SITE) --no-compile --constraint constraints.txt --no-deps \
		--only-binary=:all: --python-version $(GPU_PYTHON_VERSION) \
		--platform manylinux_2_31_x86_64 --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
		$(CARRIED)
	mkdir .whl
	$(PYTHON) -m tarfile --create $(PACKED) $(SITE)

$(SITE)/ready: $(PACKED)
	rm -rf $(SITE)
	$(PYTHON) -m tarfile --extract $(PACKED)
	touch $@

$(PEER_SITE)/ready: benchmarks/vllm_omni/requirements.txt | $(DEV)
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(PEER_SITE) --requirement $<
	touch $@

# The install also compiles the native CPU kernels, if there is a C++ compiler.
$(READY): pyproject.toml constraints.txt kernels/omni_kernels/cpu/build.py $(KERNEL_SOURCES)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable .
	touch $@

$(DEV): $(READY)
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
	$(BIN)/pip install --constraint constraints.txt --no-deps openpi-client # It pins a NumPy that it does not need.
	touch $@
