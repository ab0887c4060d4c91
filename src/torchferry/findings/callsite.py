"""Whose code is calling: the script's own, an installed library's, torch's or ours."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterable
from types import FrameType
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import ast

F = TypeVar("F", bound=Callable[..., Any])

OWN, LIBRARY, TORCH, PLUMBING = "own", "library", "torch", "plumbing"

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep

# Thin layers of torch that say nothing about where a problem lies.
_TORCH_PLUMBING = (
    *("nn/functional.py", "functional.py", "_tensor.py", "_ops.py", "overrides.py", "_jit_internal.py", "_utils.py"),
    *("nn/modules/", "autograd/", "utils/_", "_dynamo/", "_compile.py", "library.py", "_library/", "amp/", "cuda/"),
)

_adopted: set[str] = set()
_entry_codes: set[int] = set()


def adopt(packages: Iterable[str]) -> None:
    """Count these installed packages, and no others, as the script's own code."""
    _adopted.clear()
    _adopted.update(packages)
    author_of.cache_clear()


@functools.cache
def author_of(filename: str) -> str:
    if filename.startswith("<"):
        return PLUMBING if filename.startswith(("<frozen ", "<eval_with_key")) else OWN
    path = os.path.abspath(filename)
    if path.startswith(PACKAGE_FOLDER) or f"{os.sep}torchinductor_" in path:
        return PLUMBING
    torch_file = getattr(sys.modules.get("torch"), "__file__", None)
    torch_folder = torch_file and os.path.dirname(os.path.abspath(torch_file)) + os.sep
    if torch_folder and path.startswith(torch_folder):
        inside = path[len(torch_folder) :].replace(os.sep, "/")
        return PLUMBING if inside.startswith(_TORCH_PLUMBING) else TORCH
    package = _installed_package(path)
    if package == "typing_extensions":  # its `deprecated` wraps many of torch's functions
        return PLUMBING
    if package is None:
        return PLUMBING if path.startswith(_STANDARD_LIBRARY) else OWN
    is_script = filename == getattr(sys.modules.get("__main__"), "__file__", None)
    return OWN if package in _adopted or is_script else LIBRARY


def is_in_a_library(filename: str) -> bool:
    """Return whether a file is in an installed package that is not adopted, even if it is run as the script."""
    package = None if filename.startswith("<") else _installed_package(os.path.abspath(filename))
    return package is not None and package not in _adopted


def _installed_package(path: str) -> str | None:
    """Return the top-level package of a file that an installer put there."""
    parts = path.split(os.sep)
    for position in range(len(parts) - 2, 0, -1):
        if parts[position] in ("site-packages", "dist-packages"):
            return parts[position + 1].removesuffix(".py")
    for entry in sys.path:
        root = os.path.abspath(entry) + os.sep
        top = path.removeprefix(root).split(os.sep)[0]
        if path.startswith(root) and top in _installed_in(root):
            return top.removesuffix(".py")
    return None


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    """Return the top-level names that `pip install --target` left in a folder."""
    names: set[str] = set()
    with contextlib.suppress(OSError):
        for entry in os.listdir(folder):
            if entry.endswith(".dist-info"):
                with open(os.path.join(folder, entry, "RECORD"), errors="replace") as record:
                    names.update(line.split(",")[0].split("/")[0] for line in record)
    return frozenset(names)


def entry_point(function: F) -> F:
    """Mark a function that is called in place of one of torch's, so that `caller` can look just outside it."""
    _entry_codes.add(id(function.__code__))
    return function


def caller() -> FrameType | None:
    """Return the frame that called the innermost entry point. None if C called it, as a thread's target or at exit."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and id(frame.f_code) not in _entry_codes:
        frame = frame.f_back
    return frame and frame.f_back


def is_own_file(filename: str) -> bool:
    return author_of(filename) is OWN


def is_own(frame: FrameType | None) -> bool:
    return frame is not None and author_of(frame.f_code.co_filename) is OWN


def is_on_the_scripts_behalf(frame: FrameType | None) -> bool:
    """Return whether a frame is the script's own, or the standard library's at its call, as in `logging`."""
    while frame is not None and (author := author_of(frame.f_code.co_filename)) is not OWN:
        if author is not PLUMBING or not _is_standard(frame.f_code.co_filename):
            return False
        frame = frame.f_back
    return frame is not None


@functools.cache
def _is_standard(filename: str) -> bool:
    is_ours = filename.startswith(PACKAGE_FOLDER)
    return filename.startswith(_STANDARD_LIBRARY) and not is_ours and _installed_package(filename) is None


def source_of(filename: str) -> str:
    """Return the text of a file or of a `-c` command, or "" if it cannot be read."""
    import linecache

    is_the_command = filename == "<string>" and sys.argv[:1] == ["-c"]
    return sys.orig_argv[-len(sys.argv)] if is_the_command else "".join(linecache.getlines(filename))


def syntax_tree(filename: str) -> ast.Module:
    """Return a file's syntax tree, which is empty if the file cannot be read or parsed."""
    import ast

    try:
        return ast.parse(source_of(filename))
    except (SyntaxError, ValueError):
        return ast.parse("")


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the innermost line outside torchferry and torch."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and author_of(frame.f_code.co_filename) in (PLUMBING, TORCH):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
