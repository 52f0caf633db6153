PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install demo test test-slow lint reproduce bench-cpu bench-gpu

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev,ray]'
	touch $@

demo: install
	$(BIN)/cilx sweep experiments/demo.yaml

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not slow'

test-slow: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal -m slow

# These install nothing. Activate the environment that has cilx first.
reproduce:
	$(PYTHON) experiments/reproduce.py $(if $(DATA),--data "$(DATA)") $(if $(MINUTES),--time-limit $(MINUTES)) $(OPTIONS)

bench-cpu:
	$(PYTHON) benchmarks/training.py --device cpu
	$(PYTHON) benchmarks/methods.py --device cpu
	$(PYTHON) benchmarks/contention.py
	$(PYTHON) benchmarks/commands.py --device cpu

bench-gpu:
	$(PYTHON) -m pytest -m gpu --quiet
	$(PYTHON) benchmarks/training.py --device cuda --rounds 3 --compile --candidates
	$(PYTHON) benchmarks/training.py --device cuda --rounds 3 --batch-size 512
	$(PYTHON) benchmarks/methods.py --device cuda --batch-size 128
	$(PYTHON) benchmarks/projection.py --device cuda

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
