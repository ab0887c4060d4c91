"""Noting each project file as it loads, and compiling in memory those that have a draft or choose a device."""

from __future__ import annotations

import functools
import importlib.machinery
import os
import sys
import tokenize
from collections.abc import Callable
from types import CodeType
from typing import TYPE_CHECKING, Any

from torchferry._patch.ledger import Patches
from torchferry.findings import callsite
from torchferry.launch.checking import choices, drafts, facts, idle_gpu
from torchferry.launch.journal import Journal

if TYPE_CHECKING:
    import ast


def install(patches: Patches, journal: Journal) -> None:
    compiled = functools.partial(_compiled, journal)

    def make_get_code(original: Any) -> Any:
        def get_code(loader: Any, name: str | None) -> Any:
            return compiled(loader.path, name=name) or original(loader, name)

        return get_code

    def make_read_main(original: Any) -> Any:
        def read(*args: Any) -> Any:
            read, ours = original(*args), compiled(args[-1])
            return read if ours is None else (ours, *read[1:]) if isinstance(read, tuple) else ours

        return read

    def patch_pytest(rewriter: Any) -> None:
        def make(original: Any) -> Any:
            def read_cached(source: Any, *args: Any, **kwargs: Any) -> Any:
                def rewrite_asserts(tree: ast.Module) -> None:
                    rewriter.rewrite_asserts(tree, source.read_bytes(), str(source))

                return compiled(str(source), rewrite_asserts) or original(source, *args, **kwargs)

            return read_cached

        patches.wrap(rewriter, "_read_pyc", make)

    patches.wrap(importlib.machinery.SourceFileLoader, "get_code", make_get_code)
    patches.when_imported("runpy", lambda runpy: patches.wrap(runpy, "_get_code_from_file", make_read_main))
    patches.when_imported("_pytest.assertion.rewrite", patch_pytest)
    if sys.argv and os.path.isfile(sys.argv[0]) and (code := compiled(os.path.abspath(sys.argv[0]))):
        _run_in_place_of_the_script(code)


def _compiled(
    journal: Journal, path: str, also: Callable[[ast.Module], None] | None = None, name: str | None = None
) -> CodeType | None:
    """Note that an own file ran, and compile it with its draft and device choices. None if it needs no change."""
    if callsite.is_in_a_library(path) or not callsite.is_own_file(path):
        return None
    journal.append(f"files-{os.getpid()}", [{facts.RAN + os.path.abspath(path): name}])
    draft = drafts.of(path)
    try:
        with tokenize.open(path) as file:
            source = file.read()
        if not (draft or choices.may_be_in(source)):
            return None
        import ast

        tree = ast.parse(source, path)
    except (OSError, SyntaxError, ValueError):
        return None  # Python will say what is wrong with it
    if not (idle_gpu.rewrite(tree) or draft):
        return None
    if also:
        also(tree)
    return compile(tree, path, "exec", dont_inherit=True)


def _run_in_place_of_the_script(code: CodeType) -> None:
    """Make Python run `code` as its script."""
    # Python compiles its script in C, unless a path hook claims the file. It then hands over to runpy.
    import runpy

    patches = Patches()

    def claim(path: str) -> Any:
        if os.path.abspath(path) != code.co_filename:
            raise ImportError
        sys.path_hooks.remove(claim)
        patches.set(runpy, "_run_module_as_main", functools.partial(run, path))
        return claim

    def run(path: str, *args: Any) -> None:
        patches.undo()
        del sys.path_importer_cache[path]
        sys.path[:1] = [] if getattr(sys.flags, "safe_path", False) else [os.path.dirname(os.path.realpath(path))]
        main = vars(sys.modules["__main__"])
        loader = importlib.machinery.SourceFileLoader("__main__", code.co_filename)
        main.update(__file__=code.co_filename, __cached__=None, __loader__=loader)
        exec(code, main)

    sys.path_hooks.insert(0, claim)
