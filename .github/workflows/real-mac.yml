# The project's MPS tests on Apple hardware. They are the ones that run on the simulated Mac, unchanged.
name: Real Mac
on:
  workflow_dispatch:
    inputs:
      runner:
        description: A macOS runner whose MPS works. Hosted ones have reported an MPS that cannot allocate.
        default: macos-latest
permissions:
  contents: read
jobs:
  test:
    runs-on: ${{ inputs.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make .venv/.development
      - run: .venv/bin/torchferry doctor
      # Without a working MPS, fail rather than skip every test.
      - run: .venv/bin/python -c "import torchferry; torchferry.device('mps')"
      - run: make test-all
