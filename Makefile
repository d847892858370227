PYTHON ?= python3
VENV ?= .venv
DEVICE ?= cuda
BIN = $(VENV)/bin
PYTEST = OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --dist loadfile
FAST = tests/test_frameworks_agree.py tests/test_source.py tests/test_backend_protocol.py \
	tests/hips tests/formats tests/jax_backend/test_jax_blame.py \
	$(addprefix tests/pytorch/test_,nonfinite.py graph_errors.py hints.py private_names.py) \
	tests/watching/test_diagnoses.py

.PHONY: demo test test-fast lint test-ops test-versions test-torch-2.14 test-gpu test-outside bench

demo: $(VENV)/.demo
	@echo "At the prompt, try: saved, up, p t, help, quit"
	@$(BIN)/python -m gradpdb examples/recurrent_sqrt.py || test $$? = 1

test: lint
	$(PYTEST)

# The rules of blame and the wording in every framework, in about a minute.
test-fast: $(VENV)/.dev
	$(PYTEST) $(FAST)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# All of torch's operator samples; `make test` runs a seeded part.
test-ops: $(VENV)/.dev
	GRADPDB_ALL_OPS=1 $(PYTEST) --dist load tests/pytorch/test_op_db.py

test-torch-2.14: .venv-torch-2.14/.dev-2.14
	$(subst $(BIN),.venv-torch-2.14/bin,$(PYTEST))

# The core of the tests on each supported version, or on some: VERSIONS="torch-2.6 jax-0.12".
test-versions:
	$(PYTHON) tools/versions.py $(VERSIONS)

# With the torch and pytest that $(PYTHON) has. Nothing is installed, so it needs no network.
test-gpu: export PYTHONPATH := $(CURDIR)
test-gpu:
	GRADPDB_TEST_DEVICE=$(DEVICE) $(PYTHON) -m pytest -q tests/device/test_device.py
	$(PYTHON) benchmarks/device.py --device $(DEVICE)

# Another project's tests, plain and recorded: FOLDER=pytorch/test FILES="--noconftest test_nn.py".
test-outside: $(VENV)/.dev
	$(BIN)/python tools/compare_suite.py $(or $(FOLDER),$(error give FOLDER=)) $(FILES)

bench: $(VENV)/.dev
	$(BIN)/python benchmarks/steps.py
	@echo
	$(BIN)/python benchmarks/watch_script.py
	@echo
	$(BIN)/python benchmarks/checks.py
	@echo
	$(BIN)/python benchmarks/device.py
	@echo
	$(BIN)/python benchmarks/op_costs.py
	@echo
	$(BIN)/python benchmarks/scaling.py
	@echo
	$(BIN)/python benchmarks/jax_step.py
	$(BIN)/python benchmarks/jax_diagnosis.py

%/bin/python:
	$(PYTHON) -m venv $*

.PRECIOUS: %/bin/python

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet $$(grep '^torch==' requirements-dev.txt) -e .
	@touch $@

$(VENV)/.dev: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt -e .
	@touch $@ $(VENV)/.demo

%/.dev-2.14: pyproject.toml requirements-dev.txt | %/bin/python
	sed 's/^torch==.*/torch==2.14.1/' requirements-dev.txt > $*/requirements.txt
	$*/bin/python -m pip install --quiet -r $*/requirements.txt -e .
	@touch $@
