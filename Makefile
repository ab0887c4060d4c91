PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
EXTRAS := $(abspath $(VENV))/cuda-packages
GUIDES := $(abspath $(VENV))/guides
LOCK := requirements/lock.txt
PYTEST := $(BIN)/pytest -n 2 --dist worksteal
IS_NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < (3, 10))'
REDIRECT_TESTS := $(patsubst %,tests/cuda/test_%.py,redirect moves tensor_device as_on_a_gpu seeds cuda_autocast files_that_name_cuda) tests/cuda/kernels
GPU_TESTS := tests/amp tests/devices tests/export tests/tensors tests/checkpoint/test_checkpoints.py tests/cuda/test_as_on_a_gpu.py \
	tests/simulator/test_gpu_training.py tests/simulator/test_gpu_failures.py \
	tests/check/test_rule_examples.py tests/project/test_error_page.py
PACKAGE_TESTS := tests/stand_ins/test_triton.py tests/cuda/test_quantized_and_zero.py tests/stand_ins/sequence_models/test_fla_modules.py \
	tests/cuda/test_cuda_graphs.py::test_a_triton_kernel_is_replayed

.PHONY: demo test test-all lint mac-build guides matrix lock benchmarks

demo: $(VENV)/.runtime
	$(BIN)/torchferry run examples/cuda_training.py

# The simulators run on Linux. On a Mac, --simulate-mps uses the real device.
test: $(VENV)/.development
	@$(BIN)/python -m compileall -q src  # many tests start a Python, which may be set to cache nothing
	$(PYTEST) --simulate-mps -m "not slow"
	[ "$$(uname)" != Linux ] || $(PYTEST) --simulate-cuda --gpus 2 -k "cuda or gpu" -m "not starts_python" $(GPU_TESTS)

# The redirect's tests also run with no MPS device, which can hide the faults of a machine that has none.
# A test that starts its own Python does not inherit a simulator, so once is enough for it.
test-all: test $(VENV)/.cuda-packages
	$(PYTEST) --simulate-mps -m slow $(LEFT_OUT:%=--ignore=%)
	$(PYTEST) -m "not starts_python and not mps" $(REDIRECT_TESTS)
	PYTHONPATH="$(EXTRAS)" PATH="$(EXTRAS)/bin:$$PATH" $(PYTEST) --simulate-mps $(PACKAGE_TESTS)
	[ "$$(uname)" != Linux ] || PYTHONPATH="$(EXTRAS)/old" $(BIN)/pytest tests/stand_ins/test_triton.py -k an_old_triton

lint: $(VENV)/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# This shows that the simulated GPU compiles and links for a Mac, from any machine. It runs none of it.
mac-build: $(VENV)/.runtime
	rm -rf "$(VENV)/mac-build"
	$(BIN)/pip install --quiet --target "$(VENV)/mac-build" ziglang
	$(BIN)/pip download --quiet --no-deps --dest "$(VENV)/mac-build" --platform macosx_14_0_arm64 --only-binary :all: -r requirements/torch.txt
	PYTHONPATH="$(VENV)/mac-build" $(BIN)/python tests/support/mac_build.py "$(VENV)"/mac-build/torch-*.whl

# Each guide in two new environments: one installs a wheel, and the other the last commit by its git URL.
guides: $(VENV)/.development
	rm -rf "$(GUIDES)"
	$(BIN)/python -m build --wheel --outdir "$(GUIDES)" .
	for source in "$(GUIDES)"/*.whl "git+file://$(CURDIR)"; do \
		$(BIN)/python -m venv --clear "$(GUIDES)/environment" && \
		"$(GUIDES)/environment/bin/pip" install --quiet -r requirements/torch.txt "$$source" && \
		GUIDES_ENVIRONMENT="$(GUIDES)/environment" $(BIN)/pytest tests/project/test_guides.py || exit 1; \
	done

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
	$(BIN)/pip install --quiet --no-deps --target "$(EXTRAS)/old" 'triton==3.4.0; sys_platform == "linux"'
	touch $@
