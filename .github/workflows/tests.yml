name: Tests
on:
  pull_request:
  push:
    branches: [main]
permissions:
  contents: read
concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true
jobs:
  linux:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: requirements/*.txt
      - run: make lint test-all
  macos:
    runs-on: macos-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: requirements/*.txt
      - run: make .venv/.development
      - run: .venv/bin/torchferry doctor
      # A hosted Mac's MPS may not work, and the tests that need it then skip. real-mac.yml insists on it.
      - run: .venv/bin/pytest -n 2 -m "not slow"
  windows:
    runs-on: windows-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: requirements/*.txt
      - run: pip install -c requirements/lock.txt -r requirements/torch.txt -r requirements/tests.txt -e .
      - run: torchferry run examples/cuda_training.py
      # The rest of the suite relies on signals, a POSIX shell or the simulators.
      - run: >-
          pytest -n 2 -m "not slow" tests/amp tests/devices tests/export tests/tensors
          tests/checkpoint/test_stored_files.py tests/cuda/test_as_on_a_gpu.py tests/cuda/test_redirect.py
