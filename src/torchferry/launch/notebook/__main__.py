from __future__ import annotations

import ast
import builtins
import linecache
import os
import sys
from types import ModuleType

from torchferry.findings import cells
from torchferry.launch.checking import idle_gpu
from torchferry.launch.notebook import magics, translation


def run(notebook: str) -> None:
    """As in a kernel: the folder is the notebook's, and `__main__` has no file for a spawned worker to import."""
    sources = translation.of_notebook(notebook)
    os.chdir(os.path.dirname(notebook))
    sys.path[:1] = [os.getcwd()]
    sys.argv[:] = [notebook, *sys.argv[2:]]
    os.environ["MPLBACKEND"] = "agg"
    main = sys.modules["__main__"] = ModuleType("__main__")
    shell = magics.Shell(vars(main))
    vars(builtins).update(get_ipython=lambda: shell, display=magics.display)
    for number, source in sources.items():
        name = cells.file_name(notebook, number)
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
        idle_gpu.rewrite(tree := ast.parse(source, name))
        code = compile(tree, name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        if waiting := eval(code, vars(main)):
            import asyncio

            asyncio.run(waiting)
        shell.end_cell()


if __name__ == "__main__":
    this_module = sys.modules[__name__]  # which must outlive its place as `__main__`
    run(sys.argv[1])
