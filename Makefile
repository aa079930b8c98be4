PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder
# Stubs refuse a runtime older than their generator, so the generator is old, and has a venv of its own.
STUB_TOOLS := grpcio-tools==1.66.2 mypy-protobuf==3.6.0
# The API as it was last released. Clients that were built on it must keep working.
RELEASED_API := tests/data/released_api.binpb
# Qwen-Image-2.1 needs a newer diffusers, and the other tests of the contract a newer numpy.testing.
ON_LOWEST := not qwen_image_21 and (not test_contract or generate_is_within or drift_is_zero)
HAS_MICROMAMBA := $(shell command -v micromamba)
# A machine with a GPU may have no network, so nothing is installed for it. docs/gpu.md lists what it needs.
GPU_PYTHON := $(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON))
# The tests start hundreds of processes, and each would compile the source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-slow test-lowest test-gpu lint check-stubs pytest pytest-slow peers programs
.PHONY: bench bench-gpu stubs release-api

demo: .venv/installed
	$(BIN)/python examples/demo.py out/demo
	@echo
	@echo "To try it in a browser, run this, and open http://127.0.0.1:8000/"
	@echo "  $(BIN)/flowtick serve --http-port 8000"

test: .venv/installed
	$(MAKE) --jobs=2 lint pytest

# The peers' environments are installed while our own slow tests run.
test-slow: .venv/installed programs
	$(MAKE) --jobs=2 pytest-slow peers check-stubs
	$(MAKE) --jobs=2 --output-sync test-omni $(if $(HAS_MICROMAMBA),test-unirl)

include tests/compat/omni.mk
include tests/compat/unirl.mk

peers: .venv-omni/installed $(if $(HAS_MICROMAMBA),.venv-unirl/installed)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	$(BIN)/buf breaking --against $(RELEASED_API)

check-stubs: .tools/stubs/installed
	rm -rf build/stubs && mkdir -p build/stubs && tools/stubs.sh .tools/stubs build/stubs
	diff -r -x __init__.py -x __pycache__ build/stubs/flowtick/v1 flowtick/v1 || { echo "run: make stubs"; exit 1; }

pytest: .venv/installed
	$(PYTEST) -m "not slow"

pytest-slow: .venv/installed programs
	$(PYTEST) -m slow

# The oldest version of each dependency that pyproject.toml allows. The tests only check that they resolve.
test-lowest: .venv/installed
	$(BIN)/uv venv --clear --python $(BIN)/python .tools/lowest
	$(BIN)/uv pip install --system-certs --python .tools/lowest --resolution lowest-direct --only-binary :all: \
		-r pyproject.toml --extra ray --extra train --extra video
	$(BIN)/uv pip install --system-certs --python .tools/lowest -e . pytest pytest-timeout hypothesis cryptography
	.tools/lowest/bin/pytest tests/models/test_contract.py tests/models/test_causal_lm.py tests/unit/test_input_files.py \
		tests/unit/test_prompt_reader.py tests/stack/test_image_files.py tests/stack/test_video.py -k "$(ON_LOWEST)"

# The tests that start no stack and load no model.
test-quick: .venv/installed
	$(BIN)/pytest tests/unit -m "not slow"

test-gpu:
	$(GPU_PYTHON) -m pytest -m gpu

bench: .venv/installed
	$(BIN)/python -m benchmarks

bench-gpu:
	$(GPU_PYTHON) -m benchmarks.gpu

stubs: .tools/stubs/installed
	tools/stubs.sh .tools/stubs .

# Run this after adding to the protos, so that the additions are guarded too.
release-api: .venv/installed
	$(BIN)/buf breaking --against $(RELEASED_API)
	$(BIN)/buf build --exclude-source-info -o $(RELEASED_API)

# Few of the libraries' modules are ever imported, so each is compiled when it first is.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile -c constraints.txt torch
	$(BIN)/pip install -q --no-compile -c constraints.txt -e '.[dev]'
	touch $@

.tools/stubs/installed:
	$(PYTHON) -m venv .tools/stubs
	.tools/stubs/bin/pip install -q $(STUB_TOOLS)
	touch $@

# Other people's clients and tools. Where one is neither installed nor installable, its tests are skipped; in CI they fail.
programs: $(if $(HAS_MICROMAMBA),.tools/conda/bin/grpcurl) $(if $(shell command -v npm),tests/node/node_modules)

.tools/conda/bin/grpcurl:
	micromamba create -q -y -p $(CURDIR)/.tools/conda -c conda-forge grpcurl docker-compose

tests/node/node_modules: tests/node/package.json
	cd tests/node && npm install --no-package-lock --no-audit --no-fund --silent && touch node_modules
