PYTHON ?= python3
BIN := .venv/bin
PYTEST := scripts/loopback-only $(BIN)/pytest
# pfl's own environment, which borrows this one's torch so that all three train with the same.
PFL := .venv/pfl
FEDJAX := .venv/fedjax
# The newest Flower's environment, which borrows all other packages from this one.
NEWEST_FLOWER := .venv/newest-flower
NEWEST_FLOWER_PYTEST := scripts/loopback-only $(NEWEST_FLOWER)/bin/python -m pytest
BORROW = $(BIN)/python -c 'import site; print(*site.getsitepackages())' > "$$(echo $(@D)/lib/*/site-packages)/borrowed.pth"
BENCH := scripts/loopback-only $(BIN)/python -m benchmarks

.PHONY: test-newest test-oldest test-newest-flower test-newest-flower-long
.PHONY: install bundle demo test models test-slow test-long slow-commands slow-others slow-federations slow-operations image bench bench-gpu lint docs site

install: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Umbel needs Python 3.11+: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@echo "Installing into .venv. The first time takes a few minutes."
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/umbel simulate

test: install
	$(PYTEST) -m 'not slow' --numprocesses 2 --dist loadfile

models: install
	$(BIN)/python scripts/fetch_models.py

test-slow: install
	$(MAKE) --jobs 2 --output-sync slow-commands slow-others
	$(MAKE) --jobs 2 --output-sync slow-federations slow-operations

# Each pair runs side by side, in network namespaces of their own. Real federations mostly wait, and have deadlines, so
# they don't run beside the tests that train.
SLOW := -m 'slow and not long'
COMMAND_TESTS := tests/algorithms tests/api tests/cli tests/studies tests/tasks
slow-commands:
	$(PYTEST) $(SLOW) $(COMMAND_TESTS)

slow-others:
	$(PYTEST) $(SLOW) $(addprefix --ignore=,$(COMMAND_TESTS) tests/deployment)

OPERATION_TESTS := $(addprefix tests/deployment/,test_operations.py test_compose.py test_secure_federation.py)
slow-federations:
	$(PYTEST) $(SLOW) $(addprefix --ignore=,$(OPERATION_TESTS)) tests/deployment

slow-operations:
	$(PYTEST) $(SLOW) $(OPERATION_TESTS)

bundle:
	scripts/build-bundle tabular,timm timm/resnet18.a1_in1k

test-long: install bundle
	$(PYTEST) -m long

# The quick tests without constraints.txt, at either end of the ranges in pyproject.toml. PYTHON picks the interpreter.
test-newest test-oldest: install
	PYTHON=$(PYTHON) scripts/try-versions $(@:test-%=%) --numprocesses 2 --dist loadfile

$(NEWEST_FLOWER)/.installed: pyproject.toml constraints-newest-flower.txt | install
	$(BIN)/python -m venv $(NEWEST_FLOWER)
	$(BORROW)
	$(NEWEST_FLOWER)/bin/pip install --quiet --constraint constraints-newest-flower.txt --editable .
	touch $@

# A real federation over HTTPS, its public port, the patches, and a trace of the addresses that Flower connects to.
test-newest-flower: $(NEWEST_FLOWER)/.installed
	$(NEWEST_FLOWER_PYTEST) tests/deployment/test_flower_*.py tests/transport/test_flower_arrays.py \
		'tests/simulation/test_engines.py::test_a_trace_shows_no_address_beyond_loopback[demo --set clients.count=1]'

# Every deployment test, with those that CI has no time for, such as the short soak.
test-newest-flower-long: test-newest-flower
	$(NEWEST_FLOWER_PYTEST) --ignore-glob='*/test_flower_*.py' tests/deployment

$(PFL)/.installed: | install
	$(BIN)/python -m venv $(PFL)
	$(BORROW)
	$(PFL)/bin/pip install --quiet --no-warn-conflicts pfl==0.6.0
	touch $@

$(FEDJAX)/.installed: | install
	$(BIN)/python -m venv $(FEDJAX)
	$(FEDJAX)/bin/pip install --quiet fedjax==0.0.17 "jax<0.6" safetensors
	touch $@

image: install
	scripts/try-image

bench: $(PFL)/.installed $(FEDJAX)/.installed
	$(BENCH).start
	$(BENCH).released
	$(BENCH).variants
	$(BENCH).simulators --pfl $(PFL)/bin/python --fedjax $(FEDJAX)/bin/python

bench-gpu: $(PFL)/.installed
	$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available() and "PyTorch finds no CUDA device.")'
	$(PYTEST) -k 'cuda or gpu_fail' --numprocesses auto --maxprocesses 6
	$(BENCH).gpu --pfl $(PFL)/bin/python --repeats 2

site: install
	$(BIN)/mkdocs build
	@echo "To read it: $(BIN)/mkdocs serve"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/python scripts/config_reference.py > docs/configuration.md
	$(BIN)/python scripts/api_reference.py > docs/api.md
	$(BIN)/python scripts/combinations.py > docs/combinations.md
