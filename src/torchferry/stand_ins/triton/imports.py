"""For `check` where Triton is installed: an import of it that works here would still end the run on a Mac."""

from __future__ import annotations

import ast
import sys
from typing import Any

from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry.findings import callsite
from torchferry.findings.log import Log
from torchferry.findings.sites import Site
from torchferry.stand_ins.definition import CUDA_PACKAGE
from torchferry.stand_ins.importing import finder
from torchferry.stand_ins.triton.launches import TRITON_KERNEL


def install(patches: Patches, log: Log) -> None:
    """Record a file's unguarded import of Triton when it defines a kernel, since torch often imports Triton first."""
    files_read: set[str] = set()

    def make_init(original: Function) -> Function:
        def define(kernel: Any, fn: Any, *args: Any, **kwargs: Any) -> None:
            file = fn.__code__.co_filename
            if file not in files_read and callsite.is_own_file(file):
                files_read.add(file)
                if (line := _unconditional_import(file)) and not finder.has_a_fallback(sys._getframe()):
                    action = "used the installed Triton"
                    log.record(CUDA_PACKAGE, "import triton", action, TRITON_KERNEL.problem, site=Site(file, line))
            original(kernel, fn, *args, **kwargs)

        return define

    def watch(triton: Any) -> None:
        if not isinstance(triton, finder.StandInModule) and hasattr(triton, "JITFunction"):
            patches.wrap(triton.JITFunction, "__init__", make_init)

    patches.when_imported("triton", watch)


def _unconditional_import(file: str) -> int | None:
    for node in callsite.syntax_tree(file).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module or ""]
            if not getattr(node, "level", 0) and any(name.partition(".")[0] == "triton" for name in names):
                return node.lineno
    return None
