name: torchferry check
description: List the lines of a PyTorch program that would break on a Mac or a GPU. Needs a Linux runner, with the project installed.
inputs:
  program:
    description: What to check, such as "train.py --epochs 1" or "-m pytest". Quotes group words; nothing is expanded.
    required: true
  options:
    description: Options of `torchferry check`, such as "--device cuda --steps 5 --require-device".
    default: ""
  working-directory:
    description: The folder to run in.
    default: "."
runs:
  using: composite
  steps:
    - name: Install torchferry
      shell: bash
      run: python -m pip install --quiet "$GITHUB_ACTION_PATH"
    - name: Check
      shell: python
      working-directory: ${{ inputs.working-directory }}
      # Inputs go through the environment, so that they are never read as code.
      env:
        PROGRAM: ${{ inputs.program }}
        OPTIONS: ${{ inputs.options }}
      run: |
        import os, shlex, subprocess, sys

        options, program = (shlex.split(os.environ.pop(name)) for name in ("OPTIONS", "PROGRAM"))
        sys.exit(subprocess.call([sys.executable, "-m", "torchferry", "check", "--format", "github", *options, *program]))
