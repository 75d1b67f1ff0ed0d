PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Each test file runs in one process, so that its fixtures are created once.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
KERNEL_SOURCES := $(shell find custom_ops -type f)

# Tests that need a data set or the Hub run only if this directory exists.
export TF_NLM_DATA ?= $(abspath ../shared/data)

.PHONY: demo test test-full lint benchmark notebooks clean

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test: lint
	$(PYTEST)

test-full: lint $(VENV)/peers $(VENV)/libtensorflow
	$(PYTEST) -m 'slow or not slow'

benchmark: $(VENV)/peers
	$(BIN)/python -m benchmarks.cross_entropy
	$(BIN)/python -m benchmarks.tasks

notebooks: $(patsubst %,build/%,$(wildcard notebooks/*.ipynb))

build/notebooks/%: notebooks/% $(VENV)/jupyter
	PATH="$(abspath $(BIN)):$$PATH" jupyter nbconvert --execute --to notebook --output-dir $(@D) $<

clean:
	rm -rf $(VENV) build dist *.egg-info tf_nlm/ops/*.so

# TensorFlow is installed first, so that the build finds its headers without a second copy.
$(VENV)/tools: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -c "import tomllib; \
		print(*tomllib.load(open('pyproject.toml', 'rb'))['build-system']['requires'], sep='\n')" \
		> $(VENV)/build-requirements.txt
	$(BIN)/pip install --quiet -r $(VENV)/build-requirements.txt
	touch $@

$(VENV)/installed: $(VENV)/tools setup.py $(KERNEL_SOURCES)
	$(BIN)/pip install --quiet --no-build-isolation --editable '.[dev]'
	touch $@

$(VENV)/peers: $(VENV)/installed
	$(BIN)/pip install --quiet --no-build-isolation --editable '.[dev,peers]'
	touch $@

$(VENV)/jupyter: $(VENV)/installed
	$(BIN)/pip install --quiet --no-build-isolation --editable '.[dev,notebooks]'
	touch $@

# An older runtime, as in TF Serving, on which the exports are run too.
$(VENV)/libtensorflow:
	micromamba create --yes --quiet --prefix $(abspath $@) --channel conda-forge libtensorflow=2.19
