PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
CONTAINED := scripts/on-loopback $(BIN)/python

.PHONY: run test lint benchmarks gpu

run: .venv/base.stamp
	$(BIN)/python -m runner $(ARGS)

test: .venv/dev.stamp
	$(CONTAINED) -m pytest --quiet --numprocesses 2 --dist worksteal $(ARGS)

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: .venv/dev.stamp
	$(CONTAINED) -m benchmarks $(ARGS)

gpu: .venv/dev.stamp
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no GPU')"
	$(CONTAINED) -m pytest -m cuda
	$(CONTAINED) -m benchmarks gpu

$(BIN)/python:
	$(PYTHON) -c "import sys; (3, 11) <= sys.version_info < (3, 14) or sys.exit('onecopy needs Python 3.11 to 3.13; name one with PYTHON=')"
	$(PYTHON) -m venv .venv

# Torch goes in first and alone, so that pip settles on its build before anything else asks for one.
.venv/torch.stamp: constraints.txt | $(BIN)/python
	$(INSTALL) $(shell grep '^torch==' constraints.txt)
	touch $@

.venv/base.stamp: .venv/torch.stamp pyproject.toml
	$(INSTALL) --editable .
	touch $@

.venv/dev.stamp: .venv/torch.stamp pyproject.toml
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/base.stamp
