"""What a spawned worker gets from the main file, which it runs again, but not under its guard."""

from __future__ import annotations

import ast
import builtins
import functools
import gc
import io
import os
import shutil
import sys
import threading
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from torchferry._patch.ledger import Patches
from torchferry.findings import callsite

_AS_A_WORKER_NAMES_IT = "__mp_main__"

# The files that the main file wrote or removed outside its guard, as each spawned worker would do again.
unguarded_writes: list[str] = []


def watch_writes(patches: Patches) -> None:
    def make(is_a_write: Callable[..., bool], original: Callable[..., Any]) -> Any:
        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            may_be_the_first = args and not unguarded_writes and is_a_write(*args, **kwargs)
            if may_be_the_first and callsite.is_on_the_scripts_behalf(sys._getframe().f_back) and lacks_a_guard():
                unguarded_writes.append(str(args[0]))
            return original(*args, **kwargs)

        return staticmethod(call)  # a class may keep `open`, and a builtin never becomes a method

    def opens_to_write(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> bool:
        return "w" in str(mode) and isinstance(file, str | os.PathLike) and file != os.devnull

    for owner in (builtins, io):
        patches.wrap(owner, "open", functools.partial(make, opens_to_write))
    patches.wrap(shutil, "rmtree", functools.partial(make, lambda *_, **__: True))
    patches.on_undo(unguarded_writes.clear)


def globals_of(module: ModuleType) -> dict[str, Any]:
    """Return the globals that a module's functions use. In a spawned worker, the main module holds only a copy."""
    return _globals_behind(module) if module.__name__ == _AS_A_WORKER_NAMES_IT else vars(module)


@functools.cache
def _globals_behind(main: ModuleType) -> dict[str, Any]:
    scopes = (each.__globals__ for each in gc.get_referrers(vars(builtins)) if type(each) is FunctionType)
    return next((scope for scope in scopes if scope.get("__name__") == _AS_A_WORKER_NAMES_IT), vars(main))


def lacks_a_guard() -> bool:
    """Return whether a worker that runs the main file again would come to the line that is starting it."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    main, line = vars(sys.modules["__main__"]), 0
    while frame is not None:
        line = frame.f_lineno if frame.f_globals is main and frame.f_code.co_name == "<module>" else line
        frame = frame.f_back
    guards = _guards()
    return bool(line) and guards is not None and not any(g.lineno <= line <= (g.end_lineno or 0) for g in guards)


def is_defined_again(definition: Callable[..., object]) -> bool:
    """Return whether a worker has a function or class of this name, once it has imported its module."""
    if definition.__module__ not in ("__main__", _AS_A_WORKER_NAMES_IT):
        return True
    guards, name = _guards(), definition.__qualname__.partition(".")[0]
    guarded = (node for guard in guards or () for node in ast.walk(guard))
    return guards is not None and not any(
        isinstance(n, ast.FunctionDef | ast.ClassDef) and n.name == name for n in guarded
    )


def _guards() -> list[ast.If] | None:
    """Return the main file's `if` statements that test `__name__`, or None if a worker would not run that file."""
    main = vars(sys.modules["__main__"])
    is_a_package = getattr(main.get("__spec__"), "name", "").endswith("__main__")
    return None if is_a_package or "__file__" not in main else _guards_in(main["__file__"])


@functools.cache
def _guards_in(file: str) -> list[ast.If] | None:
    tree = callsite.syntax_tree(file)
    guards = [node for node in ast.walk(tree) if isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)]
    return guards if tree.body else None
