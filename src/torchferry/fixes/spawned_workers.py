"""macOS and Windows spawn their workers, which a script that was written for Linux's forked ones may not survive."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import pickle
import sys
import threading
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import torch

from torchferry._patch.conditions import When
from torchferry._patch.interceptor import Function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix

SPAWNED_WORKERS = Rule(
    "spawned-workers",
    "unsupported",
    "A worker that could not be spawned, for want of a `__main__` guard or because of a lambda, is forked as on Linux.",
    "Put the script's work under `if __name__ == '__main__':`, and give workers only top-level functions and classes.",
    problem="The workers fail: a spawned one imports the script again, and is sent its work by pickle.",
)
NO_WORKERS = Rule(
    "no-workers",
    "fallback",
    "On Windows, which cannot fork, such a DataLoader loads in the main process, and `worker_init_fn` is not called.",
    SPAWNED_WORKERS.cure,
    problem=SPAWNED_WORKERS.problem,
)

_PICKLING_ERRORS = (pickle.PicklingError, AttributeError, TypeError)
_DEPTH = 4  # reaches a dataset inside a subset inside a worker's arguments


@fix(
    SPAWNED_WORKERS,
    NO_WORKERS,
    when=When("cpu", "mps", "xpu"),
    issue=162612,
    verified="cpu",
    reproducer="""
    options = {'num_workers': 1, 'multiprocessing_context': 'spawn', 'collate_fn': lambda items: sum(items)}
    assert list(torch.utils.data.DataLoader(range(4), 2, **options)) == [1, 5]
    """,
)
def install(patches: Patches, log: Log) -> None:
    def make_start(spawn: Function) -> Any:
        def start(process: Any) -> Any:
            if not (reason := _why_not_spawn([process, *vars(process).values()])):
                try:
                    return spawn(process)  # which pickles before it starts anything
                except _PICKLING_ERRORS as error:
                    reason = f"its work cannot be pickled ({error})"
            from multiprocessing import popen_fork

            log.record(SPAWNED_WORKERS, "multiprocessing", f"forked a worker, since {reason}")
            process._start_method = "fork"
            return popen_fork.Popen(process)

        return staticmethod(start)

    def make_iterator(original: Function) -> Function:
        def get_iterator(loader: Any) -> Any:
            work = [loader.dataset, loader.collate_fn, loader.worker_init_fn]
            if not (loader.num_workers and (reason := _why_not_spawn(work) or _why_not_pickle(work))):
                return original(loader)
            log.record(NO_WORKERS, "DataLoader", f"loaded in the main process, since {reason}")
            vars(loader).update(num_workers=0, persistent_workers=False, timeout=0)
            return original(loader)

        return get_iterator

    def patch(contexts: Any) -> None:
        for kind in (contexts.SpawnProcess, contexts.ForkServerProcess):
            patches.wrap(kind, "_Popen", make_start)

    if hasattr(os, "fork"):
        patches.when_imported("multiprocessing.context", patch)
    else:
        wrap_method(patches, torch.utils.data.DataLoader, "_get_iterator", make_iterator)


def _why_not_spawn(work: list[Any]) -> str:
    """A spawned worker runs the main file again, without the code under its guard."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    main, outermost = vars(sys.modules["__main__"]), None
    while frame is not None:
        outermost = frame if frame.f_globals is main and frame.f_code.co_name == "<module>" else outermost
        frame = frame.f_back
    is_a_package = getattr(main.get("__spec__"), "name", "").endswith("__main__")  # which is never run again
    if outermost is None or is_a_package or not (tree := _parsed(outermost.f_code.co_filename)):
        return ""
    guards = [node for node in ast.walk(tree) if isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)]
    if not any(guard.lineno <= outermost.f_lineno <= (guard.end_lineno or 0) for guard in guards):
        return "the script has no `__main__` guard"
    unguarded = [node for node in tree.body if node not in guards]
    guarded_only = {name for node in guards for name in _names_bound_by(node)}
    guarded_only -= {name for node in unguarded for name in _names_bound_by(node)}
    needed = sorted(guarded_only.intersection(_globals_used_by(work, _DEPTH)))
    return f"it uses `{needed[0]}`, which is set only under the `__main__` guard" if needed else ""


def _why_not_pickle(work: list[Any]) -> str:
    class Trial(pickle.Pickler):
        def persistent_id(self, obj: Any) -> Any:
            is_sent_specially = type(obj).__module__.startswith(("multiprocessing", "numpy"))
            return 0 if is_sent_specially or isinstance(obj, torch.Tensor) else None

    try:
        with open(os.devnull, "wb") as nowhere:
            Trial(nowhere).dump(work)
    except _PICKLING_ERRORS as error:
        return f"its work cannot be pickled ({error})"
    return ""


@functools.cache
def _parsed(file: str) -> ast.Module | None:
    try:
        return ast.parse(source) if (source := "".join(linecache.getlines(file))) else None
    except (SyntaxError, ValueError):
        return None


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


def _globals_used_by(value: Any, depth: int) -> Iterator[str]:
    """Those that a worker would look up in the main file: its functions and classes, and what their code reads."""
    owner = value if isinstance(value, FunctionType | type) else type(value)
    if owner.__module__ == "__main__":
        yield owner.__qualname__.partition(".")[0]
        methods = [owner] if isinstance(owner, FunctionType) else [v for k, v in vars(owner).items() if k != "__init__"]
        for method in methods:
            yield from _globals_read_by(method.__code__) if isinstance(method, FunctionType) else ()
    inside = value[:16] if type(value) in (list, tuple) else list(getattr(value, "__dict__", {}).values())
    for item in inside if depth and not isinstance(value, type) else ():
        yield from _globals_used_by(item, depth - 1)


def _globals_read_by(code: CodeType) -> Iterator[str]:
    import dis

    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
