"""`make demo` with a Python that is too old, or a `.venv` that cannot be used."""

import os
import shutil
import subprocess
import sys

import pytest
from host import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


# It runs `-c` as the given version would. Its environments hold itself and programs that do nothing.
FAKE_PYTHON = """#!/bin/sh
if [ "$1" = -c ]; then exec "{real}" -c "import sys; sys.version_info = {version}; $2"; fi
mkdir -p "$3/bin" && cp "$0" "$3/bin/python"
{before_pip}
for name in pip torchferry; do printf '#!/bin/sh\\necho ran %s\\n' $name > "$3/bin/$name"; chmod +x "$3/bin/$name"; done
"""


@pytest.fixture
def project(tmp_path):
    (tmp_path / "requirements").mkdir()
    for name in ("Makefile", "pyproject.toml", "requirements/torch.txt"):
        shutil.copy(ROOT / name, tmp_path / name)
    return tmp_path


def fake_python(project, minor, before_pip=""):
    path = project / f"python3.{minor}"
    path.write_text(FAKE_PYTHON.format(real=sys.executable, version=(3, minor, 0), before_pip=before_pip))
    path.chmod(0o755)
    return path


def make_demo(project, python):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("MAKE", "MFLAGS"))}
    command = ["make", "demo", f"PYTHON={python}"]
    return subprocess.run(command, cwd=project, env=env, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("is_installed", [True, False])
def test_an_old_or_absent_python_is_refused_and_another_then_works(project, is_installed):
    done = make_demo(project, fake_python(project, 9) if is_installed else project / "absent")
    assert done.returncode and "3.10 or newer" in done.stderr and "PYTHON=" in done.stderr
    assert not (project / ".venv").exists()
    assert "ran torchferry" in make_demo(project, fake_python(project, 10)).stdout


@pytest.mark.parametrize("ending", ["exit 1", "kill -TERM $PPID; exit 0"], ids=["failed", "interrupted"])
def test_an_unfinished_creation_leaves_no_venv(project, ending):
    assert make_demo(project, fake_python(project, 12, before_pip=ending)).returncode
    assert not (project / ".venv").exists()


@pytest.mark.parametrize(("minor", "before_pip"), [(9, ""), (12, "exit 0")], ids=["old", "unfinished"])
def test_an_unusable_venv_is_named_and_not_deleted(project, minor, before_pip):
    subprocess.run([fake_python(project, minor, before_pip), "-m", "venv", project / ".venv"], check=True)
    done = make_demo(project, fake_python(project, 11))
    assert done.returncode and "rm -rf .venv" in done.stderr and "ran pip" not in done.stdout
    assert (project / ".venv/bin/python").exists()


def test_a_good_venv_is_used_whatever_the_default_python_is(project):
    subprocess.run([fake_python(project, 12), "-m", "venv", project / ".venv"], check=True)
    assert "ran torchferry" in make_demo(project, fake_python(project, 9)).stdout
