MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
# Any grounding key loads the checker, so that a request can ask for its sentences to be judged.
GROUNDING := --decoding-config '{"grounding": "off"}'
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# As if the environment were active: vLLM looks for ninja on PATH.
export PATH := $(abspath $(BIN)):$(PATH)
# Importing vLLM takes three times as long without cached bytecode.
unexport PYTHONDONTWRITEBYTECODE

PYTEST := pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
OLDER_VLLM := 0.35.0

.PHONY: serve test test-slow test-all test-older gpu-rehearsal lint install install-older

# A flag in ARGS replaces the same flag here.
serve: install
	$(BIN)/vllm serve $(MODEL) --decoding eaacd $(GROUNDING) --host 127.0.0.1 $(ARGS)

test: install
	$(BIN)/$(PYTEST) -m "not slow and not rehearsal" $(TESTS)

test-slow: install
	$(BIN)/$(PYTEST) -m slow $(TESTS)

test-all: install
	$(BIN)/$(PYTEST) $(TESTS)

test-older: install-older
	$(VENV)-older/bin/$(PYTEST) -m older $(TESTS)

# The GPU path without a GPU. FULL=1 adds start-ups, and compiles every kernel for every card.
gpu-rehearsal: install
	$(BIN)/pytest -m rehearsal $(TESTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(VENV)/.dev

install-older: $(VENV)-older/.dev

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv==0.13.15

$(VENV)/.dev: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --python $(BIN)/python --editable ".[dev]"
	touch $@

$(VENV)-older/.dev: pyproject.toml Makefile | $(VENV)/.dev
	$(BIN)/uv venv --allow-existing --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --python $(@D)/bin/python vllm==$(OLDER_VLLM) --editable ".[dev]"
	touch $@
