"""The suite on every supported torch: `make matrix`, or `make matrix TORCH=2.5.1` for one."""

import os
import shutil
import sys
from pathlib import Path

import nox

nox.options.default_venv_backend = "virtualenv"
nox.options.reuse_existing_virtualenvs = True
nox.options.error_on_missing_interpreters = True


def python_3_10() -> str:
    """torch 1.12.1 has no wheels for a newer Python. pyenv's shim exists even where that version is not selected."""
    installed = sorted(Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv")).glob("versions/3.10.*/bin/python"))
    return str(installed[-1]) if installed else shutil.which("python3.10") or "3.10"


LIBRARIES = ["-r", "requirements/libraries.txt"]
# Each release: its Python, what to install, and whether the simulator runs on it.
RELEASES = {
    "1.12.1": (python_3_10(), ["torch==1.12.1", "numpy<2", "setuptools<70"], False),
    "2.5.1": (sys.executable, ["torch==2.5.1"], False),
    "2.9.1": (sys.executable, ["torch==2.9.1"], False),  # the oldest that export supports
    "2.13.0": (sys.executable, ["torch==2.13.0", *LIBRARIES], True),
    "newest": (sys.executable, ["--upgrade", "torch", *LIBRARIES], True),
}


@nox.session
@nox.parametrize("python,release", [nox.param(python, name, id=name) for name, (python, _, _) in RELEASES.items()])
def tests(session: nox.Session, release: str) -> None:
    _, packages, has_simulator = RELEASES[release]
    session.install(*packages, "-r", "requirements/tests.txt", "-e", ".")
    session.run("python", "-m", "compileall", "-q", "src")  # as in `make test`
    session.run("pytest", "-n", "2", *["--simulate-mps"] * has_simulator, *session.posargs)
