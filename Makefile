# Every target makes the virtual environment if it is missing. Pass options on with ARGS="...".
PYTHON ?= python3
VENV   ?= .venv
DEVICE ?= cpu
ARGS   ?=

# For test-on. TORCH is a release such as 2.14, or "newest". LIBRARIES is "pinned" or "newest".
TORCH     ?= newest
LIBRARIES ?= pinned
ENVS      ?= .venvs

BIN      := $(VENV)/bin
READY    := $(VENV)/.ready
PEERS    := $(VENV)/.peers
PIP      := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST   := pytest -n 2 --device $(DEVICE)
UV       := $(ENVS)/uv/bin/uv
OTHER    := $(ENVS)/torch-$(TORCH)-$(LIBRARIES)
EXAMPLES := $(filter-out examples/_%,$(wildcard examples/*.py)) $(wildcard test/released/*/examples/*.py)

.PHONY: help demo test test-on test-wheel coverage lint docs dist examples bench bench-attribution bench-large bench-optim bench-private bench-scale parity peers

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-18s %s\n", $$1, $$2}' Makefile

demo: $(READY) ## Train a small CNN on digits and show its per-sample gradients and Jacobians
	$(BIN)/python examples/demo.py $(ARGS)

test: $(PEERS) ## Run the tests (DEVICE=cuda for a GPU)
	$(BIN)/python -m $(PYTEST) $(ARGS)

test-on: $(UV) ## Run the tests on another torch, such as TORCH=2.14 or TORCH=newest LIBRARIES=newest
	UV=$(UV) .ci/environment $(OTHER) $(TORCH) $(LIBRARIES)
	PYTHONPATH=$(CURDIR) $(OTHER)/bin/python -m $(PYTEST) $(ARGS)

test-wheel: $(UV) ## Install the wheel beside TORCH in a new environment, and run the README, the demo and core tests
	UV=$(abspath $(UV)) .ci/check_wheel $(TORCH) $(ARGS)

coverage: $(PEERS) ## Run the tests and report branch coverage
	$(BIN)/python -m $(PYTEST) --cov $(ARGS)

lint: $(READY) ## Check style, types and the order of imports between packages
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(READY) ## Build the manual into site/
	$(BIN)/mkdocs build --strict $(ARGS)

dist: $(READY) ## Build a wheel and an sdist into dist/
	rm -rf dist
	$(BIN)/python -m build $(ARGS)

examples: $(PEERS) ## Run every example quickly, those of earlier releases too, and the manual's pages that download a model
	@set -e; for example in $(EXAMPLES); do echo "== $$example"; $(BIN)/python $$example --quick $(ARGS); done
	$(BIN)/python -m pytest test/pretrained_pages.py

bench: $(PEERS) ## Measure speed and memory against other libraries
	$(BIN)/python -m benchmarks.speed $(ARGS)
	$(BIN)/python -m benchmarks.convolution $(ARGS)
	$(BIN)/python -m benchmarks.memory $(ARGS)

bench-scale: $(PEERS) ## Measure how time and memory grow with each size and with the steps, and each rank's memory under FSDP2
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.memory --section growth
	$(BIN)/python -m benchmarks.sharded

bench-attribution: $(PEERS) ## Measure influence scores and their index beside kronfluence and bergson: speed and quality
	$(BIN)/python -m benchmarks.attribution $(ARGS)

bench-large: $(PEERS) ## Measure six large models: time in Python and estimated work, or all of it with DEVICE=cuda
	$(BIN)/python -m benchmarks.large --device $(DEVICE) $(ARGS)

bench-optim: $(READY) ## Measure the optimizers
	$(BIN)/python -m benchmarks.optim $(ARGS)

bench-private: $(PEERS) ## Measure private training beside Opacus: time, memory and the held-out loss
	$(BIN)/python -m benchmarks.private $(ARGS)

parity: $(PEERS) ## Compare results with other libraries
	$(BIN)/python -m benchmarks.parity $(ARGS)

peers: $(PEERS) ## Install the libraries that tests and benchmarks compare with

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# uv, because its environments share one copy of each of torch's large CUDA packages.
$(UV):
	$(PYTHON) -m venv $(ENVS)/uv
	$(ENVS)/uv/bin/python -m pip install --quiet --constraint constraints.txt uv

$(READY): setup.cfg constraints.txt | $(BIN)/python
	$(PIP) --editable ".[dev]"
	touch $@

# Without their dependencies, which would bring torchvision and with it another torch.
$(PEERS): benchmarks/peers.txt | $(READY)
	$(PIP) --no-deps --requirement $<
	touch $@
