PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test lint matrix benchmarks

demo: $(VENV)/.runtime
	$(BIN)/torchferry run examples/cuda_training.py

# The simulator runs on Linux. On a Mac the same flag uses the real device.
test: $(VENV)/.development
	$(BIN)/pytest --simulate-mps -n 2

lint: $(VENV)/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

matrix: $(VENV)/.development
	$(BIN)/nox $(if $(TORCH),-s "tests($(TORCH))")

benchmarks: $(VENV)/.development
	$(BIN)/python benchmarks/all.py

$(VENV)/.runtime: pyproject.toml requirements/torch.txt
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -r requirements/torch.txt -e .
	touch $@

$(VENV)/.development: $(VENV)/.runtime $(wildcard requirements/*.txt)
	$(BIN)/pip install --quiet -r requirements/development.txt
	touch $@
