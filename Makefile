PYTHON ?= python3
BIN := .venv/bin
# Stubs refuse a runtime older than their generator, so the generator is old, and has a venv of its own.
STUB_TOOLS := grpcio-tools==1.66.2 mypy-protobuf==3.6.0

.PHONY: demo test lint pytest test-gpu stubs bench bench-gpu

demo: .venv/installed
	$(BIN)/python examples/demo.py out/demo

test: lint pytest test-omni

lint: .venv/installed .tools/stubs/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	rm -rf build/stubs && mkdir -p build/stubs && tools/stubs.sh .tools/stubs build/stubs
	diff -r -x __init__.py -x __pycache__ build/stubs/flowtick/v1 flowtick/v1 || { echo "run: make stubs"; exit 1; }

pytest: .venv/installed
	$(BIN)/pytest

stubs: .tools/stubs/installed
	tools/stubs.sh .tools/stubs .

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt torch
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@

.tools/stubs/installed:
	$(PYTHON) -m venv .tools/stubs
	.tools/stubs/bin/pip install -q $(STUB_TOOLS)
	touch $@

include tests/compat/omni.mk
