PYTHON ?= python3
VENV ?= .venv
BIN = $(abspath $(VENV))/bin
INSTALL = $(BIN)/pip --quiet --disable-pip-version-check install
ifdef UV
INSTALL = $(UV) pip install --quiet --compile-bytecode --python $(BIN)/python
endif

.PHONY: help install dev demo test test-functions test-install test-clusters soak lint format bench bench-slurm bench-sharedfs

help:
	@echo 'make demo           count the words in the Python library, twice'
	@echo 'make install        set up $(VENV)/bin/jobyard'
	@echo 'make test           run the tests; ARGS goes to pytest'
	@echo 'make test-functions run the tests of function jobs under PYTHON, such as a newer one'
	@echo 'make test-install   install from a wheel and from git, and run elsewhere'
	@echo 'make test-clusters  test on real schedulers, as root on a disposable Debian 12'
	@echo 'make soak           the long tests, 20,000 seeds of the fault campaign, and Slurm under kills'
	@echo 'make lint           check style, types and layers; make format mends the style'
	@echo 'make bench          compare with ninja and make; ARGS=--help lists the options'
	@echo 'make bench-slurm    compare with a hand-written array, on the Slurm of test-clusters'
	@echo 'make bench-sharedfs compare a network file system with local disk, on that Slurm'

# pip compiles no editable source, and under PYTHONDONTWRITEBYTECODE every start would.
install: $(VENV)/.base
	@$(BIN)/python -m compileall -q src

dev: $(VENV)/.dev install

LIBRARY = $$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')
DEMO = $(BIN)/jobyard run -C build/demo ../../examples/wordcount/workflow.py \
	--set "data=$(LIBRARY)" --set suffix=.py

demo: install
	@rm -rf build/demo && mkdir -p build/demo
	@echo "== Counting the words in $(LIBRARY)/*.py"
	@$(DEMO)
	@echo; echo '== The commonest, from build/demo/top.tsv'
	@head -n 5 build/demo/top.tsv
	@echo; echo '== The same command again'
	@$(DEMO)
	@echo; echo "Next: $(VENV)/bin/jobyard -C build/demo status, or docs/tutorial.md"

test: dev
	$(BIN)/pytest -n 4 --dist loadgroup $(ARGS)

test-functions: VENV = build/functions
test-functions:
	$(PYTHON) -m venv --clear $(if $(UV),--without-pip) $(VENV)
	$(filter-out --compile-bytecode,$(INSTALL)) --editable . numpy pytest pytest-timeout
	$(BIN)/pytest tests/workflows/test_function_bodies.py tests/workflows/test_like_a_script.py \
		tests/executor/test_reruns.py

test-install:
	PYTHON=$(PYTHON) .ci/check-install

test-clusters:
	tests/clusters/run $(ARGS)

SEEDS ?= 0-19999
SOAK_JOBS ?= 20000

soak: dev
	$(BIN)/pytest -m soak
	$(BIN)/python tests/campaign $(SEEDS) -j $$(nproc)
	tests/clusters/run slurm --exec python tests/campaign/slurm_soak.py $(SOAK_JOBS)
	tests/clusters/run strict --exec python -m pytest -p no:cacheprovider -m soak tests/clusters/test_strict.py

lint: dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python .ci/check_structure.py

format: dev
	$(BIN)/ruff check --fix --quiet --exit-zero
	$(BIN)/ruff format

bench: install
	$(BIN)/python -m bench $(ARGS)

bench-slurm:
	tests/clusters/run slurm --exec python -m bench --rows array pilots $(ARGS)

bench-sharedfs:
	tests/clusters/run slurm --exec python -m bench --rows shared-second shared-pilots $(ARGS)

$(VENV)/.base: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo 'Jobyard needs Python 3.11 or later: make PYTHON=/path/to/python' >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	@touch $@

$(VENV)/.dev: $(VENV)/.base
	$(INSTALL) --editable '.[dev]'
	@touch $@
