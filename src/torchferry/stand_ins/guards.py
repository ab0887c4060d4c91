"""Whether a failed import would end the run, or would be caught by code that then goes on without the package."""

from __future__ import annotations

import functools
import re
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple

from torchferry.findings import callsite

if TYPE_CHECKING:
    import ast

_NAMED = r"\b(ImportError|ModuleNotFoundError)\b"
_BROAD = r"\b(Base)?Exception\b"
_EXITS = r"(sys\.)?exit\(|quit\(|os\._exit\(|\w*parser\.error\(|assert (False|0)\b"
# It catches each failure, only to raise one error that lists them all.
_COLLECTS_FAILURES = ("transformers.dynamic_module_utils", "check_imports")


class _Guard(NamedTuple):
    lines: range
    is_broad: bool


def importer(frame: FrameType | None) -> FrameType | None:
    """The frame that asked for the running import."""
    while frame is not None and (_is_importlib(frame) or frame.f_code.co_filename.startswith(callsite.PACKAGE_FOLDER)):
        frame = frame.f_back
    return frame


def machinery(frame: FrameType | None) -> list[str]:
    """The names of importlib's functions that are running for the import, innermost first."""
    names, end = [], importer(frame)
    while frame is not None and frame is not end:
        names += [frame.f_code.co_name] * _is_importlib(frame)
        frame = frame.f_back
    return names


def is_caught(frame: FrameType | None) -> bool:
    """`except Exception` counts only directly around an import. Further out it is a program's last resort."""
    is_importing = True
    while frame is not None:
        if not _is_importlib(frame) and (frame.f_globals.get("__name__"), frame.f_code.co_name) != _COLLECTS_FAILURES:
            guards = _guards_in(frame.f_code.co_filename)
            if any(frame.f_lineno in guard.lines and (is_importing or not guard.is_broad) for guard in guards):
                return True
        is_importing, frame = _is_importlib(frame), frame.f_back
    return False


def _is_importlib(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in ("importlib", "_frozen_importlib")


@functools.cache
def _guards_in(filename: str) -> list[_Guard]:
    import ast

    guards = []
    for node in ast.walk(callsite.syntax_tree(filename)):
        if isinstance(node, ast.Try):
            clauses = [(ast.unparse(h.type) if h.type else "Exception", h.body) for h in node.handlers]
            first = [clause for clause in clauses if re.search(f"{_NAMED}|{_BROAD}", clause[0])][:1]
            caught = [errors for errors, body in first if not _gives_up(body)]
        elif isinstance(node, ast.With):
            managers = (ast.unparse(item.context_expr) for item in node.items)
            caught = [text for text in managers if re.search(rf"{_NAMED}|suppress\(.*{_BROAD}", text)]
        else:
            continue
        lines = range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1)
        guards += [_Guard(lines, is_broad=not re.search(_NAMED, errors)) for errors in caught]
    return guards


def _gives_up(body: list[ast.stmt]) -> bool:
    import ast

    return any(
        _gives_up(statement.body) and _gives_up(statement.orelse)
        if isinstance(statement, ast.If)
        else isinstance(statement, ast.Raise) or re.match(_EXITS, ast.unparse(statement))
        for statement in body
    )
