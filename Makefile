MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# As if the environment were active: vLLM looks for ninja on PATH.
export PATH := $(abspath $(BIN)):$(PATH)
# Importing vLLM takes three times as long without cached bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test gpu-rehearsal lint install

# A flag in ARGS replaces the same flag here.
serve: install
	$(BIN)/vllm serve $(MODEL) --decoding eaacd --host 127.0.0.1 $(ARGS)

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile --ignore tests/rehearsal $(TESTS)

# The GPU path without a GPU. FULL=1 adds start-ups, and compiles every kernel for every card.
gpu-rehearsal: install
	$(BIN)/pytest tests/rehearsal

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(VENV)/.dev

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv==0.13.15

$(VENV)/.dev: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --python $(BIN)/python --editable ".[dev]"
	touch $@
