"""Whether a failed import would end the run, or would be caught by code that then goes on without the package."""

from __future__ import annotations

import functools
import math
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
    reach: float  # how many calls below these lines an import may be


def importer(frame: FrameType | None) -> FrameType | None:
    """Return the frame that asked for the running import."""
    while frame is not None and (_is_importlib(frame) or frame.f_code.co_filename.startswith(callsite.PACKAGE_FOLDER)):
        frame = frame.f_back
    return frame


def machinery(frame: FrameType | None) -> list[str]:
    """Return the names of importlib's functions that are running for the import, innermost first."""
    names, end = [], importer(frame)
    while frame is not None and frame is not end:
        names += [frame.f_code.co_name] * _is_importlib(frame)
        frame = frame.f_back
    return names


def is_caught(importer: FrameType | None) -> bool:
    """Return whether a caller would catch the import's failure and go on."""
    # Far from the import, `except Exception` is a program's last resort, and no fallback.
    library = None if importer is None or callsite.is_own(importer) else _package_of(importer)
    frame, calls = importer, 0  # since the last frame that was itself importing
    while frame is not None:
        if not _is_importlib(frame) and (frame.f_globals.get("__name__"), frame.f_code.co_name) != _COLLECTS_FAILURES:
            distance = 0 if _package_of(frame) == library else calls
            guards = _guards_in(frame.f_code.co_filename)
            if any(frame.f_lineno in guard.lines and distance <= guard.reach for guard in guards):
                return True
        calls, frame = 0 if _is_importlib(frame) else calls + 1, frame.f_back
    return library == "torch"  # it handles errors far from their cause, and would compile for a stand-in of Triton


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_importlib(frame: FrameType) -> bool:
    return _package_of(frame) in ("importlib", "_frozen_importlib")


@functools.cache
def _guards_in(filename: str) -> list[_Guard]:
    import ast

    guards = []
    for node in ast.walk(callsite.syntax_tree(filename)):
        if isinstance(node, ast.Try):
            clauses = [(ast.unparse(h.type) if h.type else "Exception", h.body) for h in node.handlers]
            first = [clause for clause in clauses if re.search(f"{_NAMED}|{_BROAD}", clause[0])][:1]
            caught = [(errors, body) for errors, body in first if not _gives_up(body)]
        elif isinstance(node, ast.With):
            managers = (ast.unparse(item.context_expr) for item in node.items)
            caught = [(text, [ast.Pass()]) for text in managers if re.search(rf"{_NAMED}|suppress\(.*{_BROAD}", text)]
        else:
            continue
        lines = range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1)
        for errors, body in caught:
            # Thread pools and notebooks also catch everything one call above the script's code.
            chooses = callsite.is_own_file(filename) and not all(isinstance(s, ast.Expr | ast.Import) for s in body)
            guards.append(_Guard(lines, math.inf if re.search(_NAMED, errors) else int(chooses)))
    return guards


def _gives_up(body: list[ast.stmt]) -> bool:
    import ast

    return any(
        _gives_up(statement.body) and _gives_up(statement.orelse)
        if isinstance(statement, ast.If)
        else isinstance(statement, ast.Raise) or re.match(_EXITS, ast.unparse(statement))
        for statement in body
    )
