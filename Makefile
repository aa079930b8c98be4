PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder
# Stubs refuse a runtime older than their generator, so the generator is old, and has a venv of its own.
STUB_TOOLS := grpcio-tools==1.66.2 mypy-protobuf==3.6.0
# The API as it was last released. Clients that were built on it must keep working.
RELEASED_API := tests/data/released_api.binpb
# The tests start hundreds of processes, and each would compile the source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick test-slow lint pytest test-gpu bench bench-gpu stubs release-api programs

demo: .venv/installed
	$(BIN)/python examples/demo.py out/demo
	@echo
	@echo "To try it in a browser, run this, and open http://127.0.0.1:8000/"
	@echo "  $(BIN)/flowtick serve --http-port 8000"

test:
	$(MAKE) --jobs=2 --output-sync .venv/installed .venv-omni/installed .tools/stubs/installed programs
	$(MAKE) --jobs=2 --output-sync lint test-omni
	$(MAKE) pytest

include tests/compat/omni.mk

lint: .venv/installed .tools/stubs/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	$(BIN)/buf breaking --against $(RELEASED_API)
	rm -rf build/stubs && mkdir -p build/stubs && tools/stubs.sh .tools/stubs build/stubs
	diff -r -x __init__.py -x __pycache__ build/stubs/flowtick/v1 flowtick/v1 || { echo "run: make stubs"; exit 1; }

pytest: .venv/installed programs
	$(PYTEST) -m "not slow"

test-slow: .venv/installed programs
	$(PYTEST) -m slow

# The tests that start no process and load no model.
test-quick: .venv/installed
	$(BIN)/pytest tests/unit

test-gpu: .venv/installed
	$(BIN)/pytest -m gpu

bench: .venv/installed
	$(BIN)/python -m benchmarks

bench-gpu: .venv/installed
	$(BIN)/python -m benchmarks.gpu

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
programs: $(if $(shell command -v micromamba),.tools/conda/bin/grpcurl) $(if $(shell command -v npm),tests/node/node_modules)

.tools/conda/bin/grpcurl:
	micromamba create -q -y -p $(CURDIR)/.tools/conda -c conda-forge grpcurl docker-compose

tests/node/node_modules: tests/node/package.json
	cd tests/node && npm install --no-package-lock --no-audit --no-fund --silent && touch node_modules
