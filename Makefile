MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
ARGS ?= --host 127.0.0.1
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Importing vLLM takes three times as long without cached bytecode.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test lint install

serve: $(VENV)/.serve
	$(BIN)/vllm serve $(MODEL) --decoding eaacd $(ARGS)

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(TESTS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: $(VENV)/.dev

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv==0.13.15

$(VENV)/.serve: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --python $(BIN)/python --editable .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --python $(BIN)/python --editable ".[dev]"
	touch $@ $(VENV)/.serve
