"""The suite on every supported torch: `make matrix`, or `make matrix TORCH=2.5.1` for one."""

import os
import shutil
import sys
from pathlib import Path

import nox

nox.options.default_venv_backend = "virtualenv"
nox.options.reuse_existing_virtualenvs = True
nox.options.error_on_missing_interpreters = True


def find_python(version: str) -> str:
    """pyenv's shim exists even where that version is not selected."""
    installed = sorted(
        Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv")).glob(f"versions/{version}.*/bin/python")
    )
    return str(installed[-1]) if installed else shutil.which(f"python{version}") or version


# Unlike `make test`, which installs the locked releases, the matrix tries the newest.
LIBRARIES = ["-r", "requirements/libraries.txt"]
# Each release: its Python, what to install, and whether the simulator runs on it.
RELEASES = {
    "1.12.1": (find_python("3.10"), ["torch==1.12.1", "numpy<2", "setuptools<70"], False),  # no wheels for a newer one
    "2.5.1": (sys.executable, ["torch==2.5.1"], False),
    "2.9.1": (sys.executable, ["torch==2.9.1"], False),  # the oldest that export supports
    "2.13.0": (sys.executable, ["torch==2.13.0", "--upgrade", *LIBRARIES], True),
    "newest": (sys.executable, ["--upgrade", "torch", *LIBRARIES], True),
}


@nox.session
@nox.parametrize("python,release", [nox.param(python, name, id=name) for name, (python, _, _) in RELEASES.items()])
def tests(session: nox.Session, release: str) -> None:
    _, packages, has_simulator = RELEASES[release]
    session.install(*packages, "-r", "requirements/tests.txt", "-e", ".")
    session.run("python", "-m", "compileall", "-q", "src")  # as in `make test`
    session.run("pytest", "-n", "2", *["--simulate-mps"] * has_simulator, *session.posargs)


@nox.session
def vision(session: nox.Session) -> None:
    """The tests that reach torchvision, which has no build for the CPU-only torch 2.13.0."""
    session.install("torch==2.14.1", "torchvision==0.29.1", "-r", "requirements/tests.txt", "-e", ".")
    files = (
        "tests/check/test_rule_examples.py",
        "tests/legacy",
        "tests/fixes/test_fixes.py",
        "tests/simulator/test_limits.py",
        "tests/simulator/test_simulator.py",
    )
    session.run("pytest", "-n", "2", "--simulate-mps", *files, *session.posargs)


@nox.session
@nox.parametrize("python", [nox.param(find_python(version), id=version) for version in ("3.12", "3.13")])
def reader(session: nox.Session) -> None:
    """The checkpoint reader builds on pickle's private unpickler, so it is tested on every supported Python."""
    session.install("torch==2.13.0", "-r", "requirements/tests.txt", "-e", ".")
    session.run(
        "pytest", "-n", "2", "tests/checkpoint", "--ignore=tests/checkpoint/test_checkpoints.py", *session.posargs
    )
