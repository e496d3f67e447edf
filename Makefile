PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-quick lint

install: .venv/installed

demo: .venv/installed
	$(BIN)/privorl synthesize --level trajectory --eps 10

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile

test-quick: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow"

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The pip that comes with Python 3.11 can take over ten minutes to resolve these dependencies.
$(BIN)/pip:
	$(PYTHON) -m venv --upgrade-deps .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e ".[dev]"
	touch $@ .venv/installed
