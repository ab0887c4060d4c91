"""The values of `--stand-in`: each overrides a fallback or a changed kernel, and `PACKAGE=FILE` adds a user's own."""

from __future__ import annotations

import os
from collections.abc import Iterable

from torchferry.stand_ins import PACKAGES, offered, published


def checked(requests: Iterable[str]) -> list[str]:
    """Return the requests with absolute paths, as the script may change folder. Raise ValueError for a bad one."""
    parsed = [request.partition("=") for request in requests]
    known = {*PACKAGES, *(package for package, has_file, _ in parsed if has_file)}
    for package, has_file, file in parsed:
        if not package.isidentifier():
            raise ValueError(f"{package!r} is not the name that a package is imported by, such as mamba_ssm")
        if has_file and not (file.endswith(".py") and os.path.isfile(os.path.expanduser(file))):
            raise ValueError(f"the stand-in for {package} must be a .py file that exists, and {file!r} is not")
        if package not in known and package not in offered() and package not in published.table():
            ours = ", ".join([*PACKAGES, *offered()])
            raise ValueError(f"there are stand-ins for {ours}, but none for {package}. Add yours as {package}=FILE.py")
    return [f"{name}={os.path.abspath(os.path.expanduser(file))}" if file else name for name, _, file in parsed]


def files_of(requests: Iterable[str]) -> dict[str, str]:
    """Return each requested package, with the user's file for it or ""."""
    parsed = [request.partition("=") for request in requests]
    return {package: "" for package, _, _ in parsed} | {package: file for package, _, file in parsed if file}
