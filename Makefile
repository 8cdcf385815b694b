# The interpreter that creates .venv. Hydra's `@hydra.main` crashes on Python 3.14, so an older one is preferred.
PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11; do \
	$$python -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' 2>/dev/null && echo $$python && exit; \
	done; echo python3)
BIN := .venv/bin

.PHONY: demo test test-oldest lint coverage docs soak

demo: .venv/base
	$(BIN)/python examples/train.py

test: .venv/dev
	$(BIN)/python -m pytest -n 2 --dist worksteal $(ARGS)

test-oldest: .venv-oldest/dev
	.venv-oldest/bin/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

coverage: .venv/dev
	$(MAKE) test ARGS="--cov --cov-fail-under=90"

docs: .venv/dev
	$(BIN)/mkdocs build --strict

soak: .venv/dev
	$(BIN)/python -m benchmarks.soak $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev]"
	touch .venv/base $@

# Each floor in pyproject.toml becomes a pin. The oldest versions have no wheels for newer Pythons, and pip would try
# hundreds of boto3 releases against them.
.venv-oldest/dev: pyproject.toml
	python3.11 -m venv .venv-oldest
	grep -oE '[A-Za-z0-9_-]+(\[[a-z]+\])?>=[0-9.]+' $< | sed -E 's/(\[[a-z]+\])?>=/==/' > .venv-oldest/floors.txt
	.venv-oldest/bin/python -m pip install uv
	.venv-oldest/bin/python -m uv pip install -e ".[dev]" -c .venv-oldest/floors.txt
	touch $@

include $(wildcard benchmarks/*.mk)
