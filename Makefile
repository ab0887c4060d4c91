PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
EXTRAS := $(abspath $(VENV))/cuda-packages
LOCK := requirements/lock.txt
WORKERS := -n 2 --dist worksteal
IS_NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < (3, 10))'
REDIRECT_TESTS := $(patsubst %,tests/test_%.py,redirect moves tensor_device as_on_a_gpu seeds cuda_autocast half_kernels files_that_name_cuda)
GPU_TESTS := $(patsubst %,tests/test_%.py,as_on_a_gpu gpu_training gpu_failures autocast checkpoints devices export scaler tensors)

.PHONY: demo test test-cuda-packages lint matrix lock benchmarks

demo: $(VENV)/.runtime
	$(BIN)/torchferry run examples/cuda_training.py

# The simulator runs on Linux. On a Mac the same flag uses the real device.
# The redirect's tests then run again without it, because an MPS device can hide faults of a machine that has none.
# The library's tests also run on two simulated GPUs, for which a Mac has no simulator.
test: $(VENV)/.development
	@$(BIN)/python -m compileall -q src  # hundreds of tests start a Python, which may be set to cache nothing
	$(BIN)/pytest --simulate-mps $(WORKERS)
	$(BIN)/pytest $(WORKERS) $(REDIRECT_TESTS)
	[ "$$(uname)" != Linux ] || $(BIN)/pytest --simulate-cuda --gpus 2 $(WORKERS) -k "cuda or gpu" $(GPU_TESTS)

test-cuda-packages: $(VENV)/.cuda-packages
	PYTHONPATH="$(EXTRAS)" PATH="$(EXTRAS)/bin:$$PATH" \
		$(BIN)/pytest --simulate-mps $(WORKERS) tests/test_triton.py tests/test_quantized_and_zero.py

lint: $(VENV)/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

matrix: $(VENV)/.development
	$(BIN)/nox $(if $(TORCH),-s "tests($(TORCH))")

# To move to newer releases, empty the lock, remove the environment, and run this.
lock: $(VENV)/.cuda-packages
	{ echo "# The releases that the tests are known to pass with. Written by \`make lock\`."; \
	  PYTHONPATH="$(EXTRAS)" $(BIN)/pip freeze --exclude-editable --exclude torch --exclude torchferry | \
	  sed 's/$$/; python_version >= "3.11"/'; } > $(LOCK)

benchmarks: $(VENV)/.development
	$(BIN)/python benchmarks/all.py

# If creation fails or is interrupted, remove the folder, so that the next run starts afresh.
$(VENV):
	@$(PYTHON) $(IS_NEW_ENOUGH) || { \
		echo "torchferry needs Python 3.10 or newer, and $(PYTHON) is older or missing." \
			"Choose another with: make $(or $(MAKECMDGOALS),demo) PYTHON=python3.12" >&2; exit 1; }
	@echo "$(PYTHON) -m venv $@"
	@trap 'rm -rf $@; exit 1' HUP INT TERM; $(PYTHON) -m venv $@ || { rm -rf $@; exit 1; }

# An unusable environment is named rather than deleted, since it may hold the user's own packages.
$(VENV)/.runtime: pyproject.toml requirements/torch.txt | $(VENV)
	@{ $(BIN)/python $(IS_NEW_ENOUGH) && $(BIN)/pip --version; } >/dev/null 2>&1 || { \
		echo "$(VENV) is incomplete, or its Python is not 3.10 or newer. Remove it with: rm -rf $(VENV)" >&2; \
		echo "Then run make again. PYTHON=python3.12 chooses the Python." >&2; exit 1; }
	$(BIN)/pip install --quiet -r requirements/torch.txt -e .
	touch $@

$(VENV)/.development: $(VENV)/.runtime $(wildcard requirements/*.txt)
	$(BIN)/pip install --quiet -c $(LOCK) -r requirements/development.txt
	touch $@

$(VENV)/.cuda-packages: $(VENV)/.development
	rm -rf "$(EXTRAS)"
	DS_BUILD_OPS=0 $(BIN)/pip install --quiet --no-deps --target "$(EXTRAS)" -c $(LOCK) -r requirements/cuda-packages.txt
	touch $@
