PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(shell find server/tierserve/backends/native/csrc -type f)

.PHONY: serve install test lint format clean

# Serves the bundled supernet on 127.0.0.1:8000. More flags go in ARGS.
serve: .venv/serving
	@exec $(BIN)/tierserve serve $(ARGS)

install: .venv/developing

test: .venv/developing
	$(BIN)/pytest $(ARGS)

lint: .venv/developing
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/developing
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

clean:
	rm -rf .venv build dist

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/serving: $(INPUTS) | $(BIN)/python
	@echo "Installing tierserve into .venv and compiling its kernels. This takes a minute or two."
	$(PIP) --editable .
	@touch $@

.venv/developing: $(INPUTS) client/pyproject.toml | $(BIN)/python
	$(PIP) --editable '.[dev]' --editable client
	@touch .venv/serving $@
