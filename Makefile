PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

# The tests start hundreds of processes, and without bytecode each compiles the project again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow lint install

demo: install  ## Sweep the starter models and print the report.
	$(BIN)/farm sweep starter
	$(BIN)/farm report

test: install
	$(BIN)/pytest -q -n auto --dist worksteal

test-slow: install
	$(BIN)/pytest -q -n auto --dist worksteal -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	find kernels tests -name '*.[ch]' -o -name '*.cpp' | xargs $(BIN)/clang-format --dry-run --Werror
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -c 'import sys; sys.exit("Python 3.11 or newer is needed" if sys.version_info < (3, 11) else 0)'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt -e '.[cuda,postgres,dev]'
	touch $@
