# Each target installs what it needs into .venv, at the versions in constraints.txt. Those for GPUs install nothing.
PYTHON ?= python3
BIN := .venv/bin
# The tests start hundreds of processes, and each would compile the sources again.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 2

.PHONY: demo test test-long test-torch test-fake-cuda test-gpu test-install sweep sweep-experts sweep-lengths sweep-weights random soak lint bench bench-gpu bench-compile bench-lengths bench-sft bench-plan bench-memory bench-logits bench-sequence bench-experts bench-loop bench-estimates bench-decentralized

demo: .venv/installed-demo
	@$(BIN)/autopar run -n 2 examples/demo.py $(ARGS)

test: .venv/installed-dev
	$(PYTEST) -m "not long" $(ARGS)

test-long: .venv/installed-dev
	$(PYTEST) -m long $(ARGS)

# Another version of torch, in an environment of its own. setup.cfg's range must admit it.
TORCH_VENV ?= .venv-torch-$(TORCH)
define install-torch
	test -x $(TORCH_VENV)/bin/pip || $(PYTHON) -m venv $(TORCH_VENV)
	@grep -v '^torch==' constraints.txt > $(TORCH_VENV)/constraints.txt
	$(TORCH_VENV)/bin/pip install --quiet --disable-pip-version-check --constraint $(TORCH_VENV)/constraints.txt torch==$(TORCH) --editable '.[dev]'
endef

test-torch:
	@test -n "$(TORCH)" || { echo "Name a version: make test-torch TORCH=2.14.1"; exit 1; }
	$(install-torch)
	PYTHONDONTWRITEBYTECODE= $(TORCH_VENV)/bin/pytest -n 2 -m "not long" $(ARGS)

# A rank's code on fake CUDA tensors. It needs a CUDA build of torch, and no GPU.
test-fake-cuda: TORCH ?= 2.14.1
test-fake-cuda:
	$(install-torch)
	@$(TORCH_VENV)/bin/python -c 'import sys, torch; torch.version.cuda or sys.exit("pip installed a build of torch without CUDA")'
	PYTHONDONTWRITEBYTECODE= $(TORCH_VENV)/bin/pytest tests/fake_cuda $(ARGS)

# These two run in $(PYTHON) as it is, which must have torch, transformers and pytest.
test-gpu:
	PYTHONPATH=. $(PYTHON) -m pytest tests/gpu $(ARGS)

bench-gpu:
	@PYTHONPATH=. $(PYTHON) -m benchmarks.gpu $(ARGS)

test-install: .venv/installed-dev
	@$(BIN)/python -m tests.installed

sweep: .venv/installed-dev
	@$(BIN)/python -m tests.sweep.main $(ARGS)

sweep-experts: .venv/installed-dev
	@HF_HUB_OFFLINE=1 $(BIN)/python -m tests.sweep.experts $(ARGS)

sweep-lengths: .venv/installed-dev
	@HF_HUB_OFFLINE=1 $(BIN)/python -m tests.sweep.lengths $(ARGS)

sweep-weights: .venv/installed-dev
	@HF_HUB_OFFLINE=1 $(BIN)/python -m tests.sweep.weights $(ARGS)

random: .venv/installed-dev
	@$(BIN)/python -m tests.random_programs $(or $(ARGS),5000)

soak: .venv/installed-demo
	@$(BIN)/python -m tests.soak $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-examples
	@$(BIN)/python -m benchmarks.step_time $(ARGS)
	@$(if $(ARGS),,$(BIN)/python -m benchmarks.sequence)
	@$(if $(ARGS),,$(BIN)/python -m benchmarks.experts)

bench-sequence: .venv/installed-demo
	@$(BIN)/python -m benchmarks.sequence $(ARGS)

bench-experts: .venv/installed-examples
	@$(BIN)/python -m benchmarks.experts $(ARGS)

bench-memory: .venv/installed-demo
	@$(BIN)/python -m benchmarks.memory $(ARGS)

bench-logits: .venv/installed-demo
	@$(BIN)/python -m benchmarks.logits $(ARGS)

bench-loop: .venv/installed-examples
	@$(BIN)/python -m benchmarks.loop $(ARGS)

bench-estimates: .venv/installed-demo
	@$(BIN)/python -m benchmarks.estimates $(ARGS)

bench-decentralized: .venv/installed-demo
	@$(BIN)/python -m benchmarks.decentralized $(ARGS)

bench-compile: .venv/installed-examples
	@$(BIN)/python -m benchmarks.compile_time $(ARGS)

bench-lengths: .venv/installed-dev
	@$(BIN)/python -m benchmarks.lengths $(ARGS)

bench-sft: .venv/installed-dev
	@$(BIN)/python -m benchmarks.sft $(ARGS)

bench-plan: .venv/installed-examples
	@$(BIN)/python -m benchmarks.plan_time $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("constraints.txt needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

# One stamp for each extra in setup.cfg. It is written last, so an interrupted install is taken up again.
.venv/installed-%: setup.cfg constraints.txt | $(BIN)/pip
	@echo "Installing autopar[$*] into .venv. The first time takes a few minutes."
	@$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[$*]'
	@touch $@
