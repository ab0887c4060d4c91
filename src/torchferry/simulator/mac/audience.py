"""Whose code is told that it runs on macOS.

The script's own code is, and so is a library where it decides about MPS. Code that loads native code or runs Apple's
tools never is: what it would look for on a Mac is not here, and that would be a false alarm.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from types import FrameType

from torchferry.findings import callsite

_MPS = r"(?i)(?<![a-z])mps(?![a-z])"
_NEEDS_A_REAL_MAC = (
    r"(?i)dylib|\.so\b|cdll|dlopen|(find|load)_?library|cpp_extension|\bcffi\b|\bsysctl|sw_vers|system_profiler"
    r"|vm_stat|ioreg|powermetrics|caffeinate|xcrun|(?<![a-z])(mlx|objc|coremltools)(?![a-z])"
)
_THE_SYSTEM = r"(?i)platform|system|uname|darwin|linux|mac|osx|apple"
_BUILD_SCRIPTS = ("setup.py", "hatch_build.py")
_COMPILER = os.path.join("torch", "_dynamo", "")

_judging = threading.local()


def _never_nested(judge: Callable[[FrameType | None], bool]) -> Callable[[FrameType | None], bool]:
    """Make a judge say no inside another. Judging imports modules, and an import hook must see the real system."""

    def guarded(frame: FrameType | None) -> bool:
        if getattr(_judging, "now", False):
            return False
        _judging.now = True
        try:
            return judge(frame)
        finally:
            _judging.now = False

    return guarded


@_never_nested
def is_own_code(frame: FrameType | None) -> bool:
    """Return whether the frame is the script's own, and is told of macOS."""
    return frame is not None and _is_own(frame) and not _mentions(_NEEDS_A_REAL_MAC, *_place_of(frame))


@_never_nested
def lacks_linux_names(frame: FrameType | None) -> bool:
    """Return whether Linux's own names are hidden from a frame, as they are from the script's code."""
    # Own code that is told the truth may go on to use them, but only on a path that its test of the system chose.
    if frame is None or not _is_own(frame):
        return False
    return not (_mentions(_NEEDS_A_REAL_MAC, *_place_of(frame)) and _depends_on_the_system(*_place_of(frame)))


def _is_own(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return callsite.is_own(frame) and not (os.path.basename(file) in _BUILD_SCRIPTS or callsite.is_in_a_library(file))


def _place_of(frame: FrameType) -> tuple[str, int]:
    return frame.f_code.co_filename, frame.f_lineno


@functools.cache
def _depends_on_the_system(file: str, line: int) -> bool:
    """Return whether a line is under a test of the system, or after one that may leave its block."""
    import ast
    import re

    around = [n for n in ast.walk(_syntax_tree(file)) if getattr(n, "lineno", line + 1) <= line <= _last_line(n)]
    earlier = [n for holder in around for n in ast.iter_child_nodes(holder) if 0 < _last_line(n) < line]
    leaving = [n for n in earlier if any(isinstance(part, ast.Return | ast.Raise) for part in ast.walk(n))]
    tests = (getattr(n, "test", None) or getattr(n, "subject", None) for n in [*around, *leaving])
    return any(re.search(_THE_SYSTEM, ast.unparse(test)) for test in tests if test)


def _last_line(node: object) -> int:
    return getattr(node, "end_lineno", None) or 0


@_never_nested
def decides_about_mps(frame: FrameType | None) -> bool:
    """Return whether the frame is a library's, and asks about the system in order to choose a device."""
    if frame is None or callsite.author_of(file := frame.f_code.co_filename) is not callsite.LIBRARY:
        return False
    if _mentions(_NEEDS_A_REAL_MAC, file, frame.f_lineno):
        return False
    if _mentions(_MPS, file, frame.f_lineno) or (_mentions(_MPS, file) and not _mentions(_NEEDS_A_REAL_MAC, file)):
        return True
    # A helper such as `is_apple_silicon()`. One that keeps its answer may give it to a loader later.
    is_plain_function = getattr(frame.f_globals.get(frame.f_code.co_name), "__code__", None) is frame.f_code
    if not is_plain_function or _mentions(r"\bglobal\b", file, frame.f_lineno) or (asker := frame.f_back) is None:
        return False
    place = asker.f_code.co_filename, asker.f_lineno
    return _mentions(_MPS, *place) and not _mentions(_NEEDS_A_REAL_MAC, *place)


def asks_for_compiled_code(frame: FrameType | None, name: str) -> bool:
    """Return whether torch.compile looks a name up for the code that it traces or guards. Both must get one answer.

    Code that asks for its own sake, as Inductor does before it builds a library, spells the name out.
    """
    if frame is None or name in frame.f_code.co_names or name in frame.f_code.co_consts:
        return False
    while frame is not None and _COMPILER not in frame.f_code.co_filename:
        frame = frame.f_back
    return frame is not None


@functools.cache
def _mentions(pattern: str, file: str, line: int | None = None) -> bool:
    """Return whether the function or top-level statement at a line, or else the file, matches outside its comments."""
    import ast
    import re

    if not re.search(pattern, callsite.source_of(file)):  # parsing a large file is slow
        return False
    tree = _syntax_tree(file)
    if line is None:
        return bool(re.search(pattern, ast.unparse(tree)))

    def holds(node: ast.stmt) -> bool:
        return node.lineno <= line <= (node.end_lineno or 0)

    functions = [n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef) and holds(n)]
    return any(re.search(pattern, ast.unparse(node)) for node in functions[:1] or filter(holds, tree.body))


_syntax_tree = functools.lru_cache(maxsize=8)(callsite.syntax_tree)
