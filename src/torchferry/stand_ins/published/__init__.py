"""Whether a project's copy of a kernel is one that its authors published, and so the one that a stand-in computes.

`digests.json` has, for each package and kernel, its public repositories and a digest of each version of their files.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

TABLE = Path(__file__).with_name("digests.json")
NATIVE = (".cu", ".cuh", ".cpp", ".cc", ".h", ".hpp")

# The compiled module that each Python package is built with.
BUILT_WITH = {"mamba_ssm": "selective_scan_cuda", "causal_conv1d": "causal_conv1d_cuda"}

_STRING = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"""
_C_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?\*/", re.DOTALL)
_PYTHON_COMMENT = re.compile(rf"(\"\"\".*?\"\"\"|'''.*?'''|{_STRING})|#[^\n]*", re.DOTALL)
_NAMESPACE = re.compile(r"(?<=TORCH_LIBRARY\()\w+")  # a copy may have been given another
_DEEPEST_SETUP = 4  # folders below the top of the project


@functools.cache
def table() -> dict[str, dict[str, str]]:
    return json.loads(TABLE.read_text())


def digest(source: bytes, suffix: str) -> str:
    """Return a source's digest, which comments, line ends and white space that has no meaning do not change."""
    text = source.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
    if suffix == ".py":
        lines = map(str.rstrip, _PYTHON_COMMENT.sub(r"\1", text).splitlines())
        code = "\n".join(filter(None, lines))
    else:
        code = _NAMESPACE.sub("", "".join(_C_COMMENT.sub(r"\1", text).split()))
    return hashlib.sha256(code.encode()).hexdigest()[:12]


def first_changed(names: Iterable[str], files: Iterable[Path]) -> Path | None:
    """Return the first file that is none of those published for some packages or kernels."""
    known = {each for name in names for each in table()[name]["digests"].split()}
    return next((f for f in files if not f.is_file() or digest(f.read_bytes(), f.suffix) not in known), None)


def changed_in_the_project(package: str, own_files: Iterable[str]) -> Path | None:
    """Return a changed file of the package, if the project that has `own_files` builds it from sources of its own."""
    if package not in table():
        return None
    compiled = BUILT_WITH.get(package, package)
    for folder in _folders_that_build(compiled, own_files):
        changed = first_changed([compiled], _files_in(folder, NATIVE))
        if changed := changed or first_changed([package], _files_in(folder / package, (".py",))):
            return changed
    return None


def way_round(changed: Path, name: str, accepted_as: str) -> str:
    return (
        f"{changed} is not a published version, so the built-in stand-in may compute something else. "
        f"`torchferry stand-in {name} COMMAND` starts one of your own. If the change leaves the results as they were, "
        f"`--stand-in {accepted_as}` takes the built-in one."
    )


def _folders_that_build(module: str, own_files: Iterable[str]) -> Iterator[Path]:
    """Yield each folder whose setup.py names a module: in the files' projects, or above the files."""
    files = [Path(file).absolute() for file in own_files if os.path.isfile(file)]
    setups = {folder / "setup.py" for file in files for folder in file.parents}
    for top in set(map(_top_of_the_project, files)):
        setups.update(_files_in(top, ("setup.py",), _DEEPEST_SETUP))
    is_named = re.compile(rf"""["']{module}["']""".encode()).search
    for setup in sorted(filter(os.path.isfile, setups)):
        if is_named(setup.read_bytes()) and any(_files_in(setup.parent, (".cu",))):
            yield setup.parent


def _top_of_the_project(file: Path) -> Path:
    """Return the top of a file's repository. Without one, return the working folder if the file is in it."""
    folders = [folder for folder in file.parents if not Path.home().is_relative_to(folder)]
    tops = [folder for folder in folders if os.path.exists(folder / ".git")]
    return next(iter(tops or [folder for folder in folders if folder == Path.cwd()]), file.parent)


def _files_in(top: Path, endings: tuple[str, ...], depth: int | None = None) -> Iterator[Path]:
    """Yield the files that end so, except in hidden folders and in environments."""
    for folder, inner, names in os.walk(top):
        is_the_last = len(Path(folder).parts) - len(top.parts) == depth or "pyvenv.cfg" in names
        inner[:] = [] if is_the_last else sorted(name for name in inner if name[0] != "." and name != "site-packages")
        yield from (Path(folder, name) for name in sorted(names) if name.endswith(endings))
