# `make serve MODEL=Qwen/Qwen3-0.6B FLAGS="--port 8000"`. Each target sets up what it needs in .venv.

MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
FLAGS ?=
PYTHON ?= python3
TORCH ?= torch==2.13.0
# The GPU code and the NIXL transport are checked against these. With their dependencies, they would bring CUDA's torch.
CHECKED_AGAINST := triton "flashinfer-python<0.8" apache-tvm-ffi nvidia-ml-py cuda-bindings cuda-pathfinder ninja nixl nixl-cu13

BIN := .venv/bin
BUILT_FROM := pyproject.toml setup.py $(shell find ledgerserve -path '*/csrc/*' -type f)

# The tests import little of what they install, so bytecode is left to be written on first use.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-gpu lint docs record-release

serve: .venv/installed
	$(BIN)/ledgerserve serve "$(MODEL)" $(FLAGS)

# Without the cards, of which each server that names no device would take most.
test: .venv/installed-dev
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -n 2 --dist loadfile $(FLAGS)

# One at a time, since some compare the card's free memory.
test-gpu: .venv/installed-dev
	$(BIN)/pytest -k "gpu or test_cuda_" test/model_executor $(FLAGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python -m docs.generate_flags
	$(BIN)/python -m docs.generate_families

record-release: .venv/installed-dev
	PYTHONPATH=test $(BIN)/python -m compatibility.record

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: $(BUILT_FROM) | $(BIN)/python
	$(BIN)/pip install "$(TORCH)" -e .
	touch $@

.venv/installed-dev: $(BUILT_FROM) | $(BIN)/python
	$(BIN)/pip install --no-compile "$(TORCH)" -e ".[dev]" requests tabulate einops
	[ "$$(uname)" != Linux ] || $(BIN)/pip install --no-compile --no-deps $(CHECKED_AGAINST)
	touch .venv/installed $@
