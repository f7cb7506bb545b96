GRANITE := ibm-granite/granite-3.1-1b-a400m-instruct
MODEL ?= $(GRANITE)
# A grounding file suits only the weights that it was fitted on.
GROUNDING := $(if $(filter $(GRANITE),$(MODEL)),--decoding-config examples/granite-config.json)
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# As if the environment were active: vLLM looks for ninja on PATH.
export PATH := $(abspath $(BIN)):$(PATH)
# Importing vLLM takes three times as long without cached bytecode.
unexport PYTHONDONTWRITEBYTECODE

PYTEST := pytest --numprocesses 2 --dist loadfile --ignore tests/rehearsal
OLDER_VLLM := 0.35.0
OLDER_TESTS := tests/compatibility tests/methods/test_cad.py tests/methods/test_methods.py \
	tests/observers/grounding/test_report.py tests/observers/grounding/test_withhold.py tests/observers/risk/test_serving.py \
	tests/engine/test_lora.py::test_observers_and_temper_work_with_an_adapter_on_the_head \
	tests/upstream/test_patches.py

.PHONY: serve test test-slow test-all test-older gpu-rehearsal lint install

# A flag in ARGS replaces the same flag here.
serve: install
	$(BIN)/vllm serve $(MODEL) --decoding eaacd $(GROUNDING) --host 127.0.0.1 $(ARGS)

test: install
	$(BIN)/$(PYTEST) -m "not slow" $(TESTS)

test-slow: install
	$(BIN)/$(PYTEST) -m slow $(TESTS)

test-all: install
	$(BIN)/$(PYTEST) $(TESTS)

test-older: install
	$(BIN)/uv venv --allow-existing --python $(BIN)/python $(VENV)-older
	$(BIN)/uv pip install --python $(VENV)-older/bin/python vllm==$(OLDER_VLLM) --editable ".[dev]"
	$(VENV)-older/bin/$(PYTEST) $(OLDER_TESTS)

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
