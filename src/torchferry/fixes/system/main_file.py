"""Whether a spawned worker would see what a forked one sees. It runs the main file again, but not under its guard."""

from __future__ import annotations

import ast
import functools
import multiprocessing
import sys
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from torchferry.findings import callsite
from torchferry.fixes.system import worker_globals

_CHANGING_METHODS = ("update", "merge", "set", "append", "extend", "add", "load", "parse", "clear", "pop", "defrost")

_parsed = functools.cache(callsite.syntax_tree)


def why_not_spawn(work: list[Any]) -> str:
    """Return why a spawned worker would not see `work` and its globals as a forked one does, or "" if it would."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    main, outermost = vars(sys.modules["__main__"]), None
    while frame is not None:
        outermost = frame if frame.f_globals is main and frame.f_code.co_name == "<module>" else outermost
        frame = frame.f_back
    if outermost is None:
        return ""
    file, is_a_package = outermost.f_code.co_filename, getattr(main.get("__spec__"), "name", "").endswith("__main__")
    if "__file__" not in main:
        return _why_not_from_a_notebook(work)
    is_guarded = any(guard.lineno <= outermost.f_lineno <= (guard.end_lineno or 0) for guard in _guards(file))
    if _parsed(file).body and not is_guarded and not is_a_package:  # a package's main file is never run again
        return "the script has no `__main__` guard"
    if multiprocessing.context._default_context._default_context._name == "fork":  # type: ignore[attr-defined]
        return ""  # the script chose to spawn, so it is written for that
    changed_objects = {id(main[name]) for name in _changed_late(file)[1] if name in main}
    for scope, name in worker_globals.used_by(work):
        rebound, altered = _changed_late(scope.get("__file__") or "")
        if name in rebound or name in altered or (name in scope and id(scope[name]) in changed_objects):
            return f"it uses `{name}`, which the script sets as it runs"
    return ""


def _why_not_from_a_notebook(work: list[Any]) -> str:
    """Return a reason if the work uses what a notebook or `python -c` defines, which a worker cannot import."""
    main = vars(sys.modules["__main__"])
    name = next((name for scope, name in worker_globals.used_by(work) if scope is main), None)
    return f"it uses `{name}`, which is not defined in a file" if name else ""


def _guards(file: str) -> list[ast.If]:
    """Return a file's `if` statements that test `__name__`."""
    return [
        node for node in ast.walk(_parsed(file)) if isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)
    ]


@functools.cache
def _changed_late(file: str) -> tuple[set[str], set[str]]:
    """Return the globals that are bound again, and those whose objects are altered, under the guard or in functions."""
    functions = [node for node in _parsed(file).body if isinstance(node, ast.FunctionDef)]
    rebound = {name for guard in _guards(file) for name in _names_bound_by(guard)}
    altered = set()
    for node in (node for part in [*_guards(file), *functions] for node in ast.walk(part)):
        if isinstance(node, ast.Global):
            rebound.update(node.names)
        elif isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            altered.add(_root_of(node))
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            root = _root_of(node.func)
            altered.update([root] if node.func.attr.startswith(_CHANGING_METHODS) and root not in _libraries() else [])
        elif isinstance(node, ast.Call) and _root_of(node.func).startswith(_CHANGING_METHODS):
            altered.update(map(_root_of, node.args[:1]))  # as in `setattr(config, ...)` or `update_config(config)`
    return rebound, altered - _libraries()


def _libraries() -> set[str]:
    """Return the script's names for installed modules, such as `torch` in `torch.set_num_threads(1)`."""
    named = vars(sys.modules["__main__"]).items()
    return {name for name, value in named if isinstance(value, ModuleType) and not worker_globals.is_own(vars(value))}


def _root_of(node: ast.expr) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def _names_bound_by(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.alias):
        yield (node.asname or node.name).partition(".")[0]
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    else:
        for child in ast.iter_child_nodes(node):
            yield from _names_bound_by(child)
