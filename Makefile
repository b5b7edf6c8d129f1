PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
INSTALL ?= $(BIN)/python -m pip install

.PHONY: demo test lint install docs stubs

demo: $(READY)
	$(BIN)/fedgen run

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(READY)

docs: $(READY)
	$(BIN)/python docs/settings_page.py

# Stubs need a runtime no older than their generator, so this is the lowest grpcio that fedgen accepts.
stubs:
	tools=$$(mktemp -d) && trap 'rm -rf "$$tools"' EXIT && $(PYTHON) -m venv "$$tools" && \
	"$$tools/bin/python" -m pip install --quiet grpcio-tools==1.70.0 && \
	"$$tools/bin/python" -m grpc_tools.protoc -I . --python_out=. --pyi_out=. \
		fedgen/federation/transport/stubs/hub.proto

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --constraint constraints.txt --editable '.[dev]'
	touch $@
