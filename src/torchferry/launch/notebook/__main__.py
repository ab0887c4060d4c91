"""Runs the notebook that its first argument names."""

from __future__ import annotations
import __future__

import ast
import builtins
import contextlib
import functools
import linecache
import os
import sys
from types import ModuleType
from typing import Any

from torchferry.findings import cells
from torchferry.launch.checking import idle_gpu
from torchferry.launch.notebook import translation


def run(notebook: str) -> None:
    """Run the cells as a kernel does: in the notebook's folder, and with no `__main__` file for workers to import."""
    sources = translation.of_notebook(notebook)
    os.chdir(os.path.dirname(notebook))
    sys.path[:1] = ["", os.getcwd()]  # the first follows `%cd`
    sys.argv[:] = [notebook, *sys.argv[2:]]
    os.environ["MPLBACKEND"] = "agg"
    main = sys.modules["__main__"] = ModuleType("__main__")
    cell_stack = contextlib.ExitStack()

    @functools.cache
    def get_ipython() -> Any:
        translation.require_ipython()
        from torchferry.launch.notebook.magics import Shell

        return Shell.start(cell_stack)

    vars(builtins).update(get_ipython=get_ipython, display=lambda *values, **_: print(*map(repr, values), sep="\n"))
    flags, loop = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, None
    for number, source in sources.items():
        name = cells.file_name(notebook, number)
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
        idle_gpu.rewrite(tree := ast.parse(source, name))
        code = compile(tree, name, "exec", flags, dont_inherit=True)
        flags |= code.co_flags & __future__.annotations.compiler_flag
        with cell_stack:
            if waiting := eval(code, vars(main)):
                import asyncio

                loop = loop or asyncio.new_event_loop()  # one cell's tasks go on in the next
                loop.run_until_complete(waiting)


if __name__ == "__main__":
    this_module = sys.modules[__name__]  # which must outlive its place as `__main__`
    run(sys.argv[1])
