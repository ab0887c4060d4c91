"""The lines of a project that name CUDA, read from its source. Nothing runs, so none of them is confirmed."""

from __future__ import annotations

import ast
import bisect
import collections
import os
import re
import tokenize
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from torchferry.errors import TorchferryError
from torchferry.findings import cells
from torchferry.findings.records import short_path
from torchferry.launch.notebook import translation
from torchferry.launch.reporting.crashes import CUDA_PACKAGES
from torchferry.stand_ins import PACKAGES

ONLY_FOR_CUDA = frozenset({*CUDA_PACKAGES, *PACKAGES})
_MAY_NAME_CUDA = re.compile(rf"""cuda\b|["']nccl|(?:import|from) +(?:{"|".join(ONLY_FOR_CUDA)})\b""")
_DEVICE = re.compile(r"cuda(:\d*)?|nccl|torch\.cuda\.\w+Tensor")
_ASKS = re.compile(r"""cuda\.(is_available|device_count)|is_cuda|['"]cuda['"]""")
# These work, or do nothing, where there is no CUDA.
_HARMLESS = frozenset(
    """is_available device_count is_initialized manual_seed manual_seed_all seed seed_all empty_cache
    memory_allocated max_memory_allocated memory_reserved max_memory_reserved memory_stats get_arch_list
    get_rng_state_all set_rng_state_all""".split()  # noqa: SIM905
)
_NOT_THE_PROJECTS = ("site-packages", "dist-packages", "node_modules", "__pycache__")


class Use(NamedTuple):
    node: ast.expr | ast.stmt
    operator: str  # as a finding would name it
    guard: ast.AST | None  # a test of CUDA that it depends on, or a `try` that names errors
    fails_here: bool  # and not only where a value is used later


class Line(NamedTuple):
    file: str
    cell: int | None
    line: int
    source: str
    use: Use

    @property
    def place(self) -> str:
        return (
            f"{cells.file_name(short_path(self.file), self.cell) if self.cell else short_path(self.file)}:{self.line}"
        )

    @property
    def package(self) -> str:
        return self.use.operator.partition("import ")[2]

    def fields(self) -> dict[str, object]:
        return {"file": short_path(self.file), "cell": self.cell, "line": self.line, "source": self.source}


def files_in(folder: str, most_entries: float = float("inf")) -> Iterator[str]:
    """Yield a folder's scripts and notebooks, the shallow ones first. Environments and hidden folders are left out."""
    waiting, seen = collections.deque([folder]), 0
    while waiting and seen < most_entries:
        above, folders, files = next(os.walk(waiting.popleft()), ("", [], []))
        seen += len(folders) + len(files)
        if above == folder or not {"pyvenv.cfg", "conda-meta"} & {*folders, *files}:
            inner = (name for name in sorted(folders) if not name.startswith(".") and name not in _NOT_THE_PROJECTS)
            waiting.extend(path for name in inner if not os.path.islink(path := os.path.join(above, name)))
            yield from (os.path.join(above, name) for name in sorted(files) if name.lower().endswith((".py", ".ipynb")))


def lines_in(file: str) -> list[Line]:
    """Return a file's uses of CUDA. Raise ValueError if it cannot be read as Python."""
    try:
        if cells.is_a_notebook(file):
            texts: dict[int | None, str] = dict(translation.of_notebook(file).items())
        else:
            with tokenize.open(file) as stream:
                texts = {None: stream.read()}
        return [line for cell, text in texts.items() for line in _lines_of(file, cell, text)]
    except (OSError, SyntaxError, RecursionError, MemoryError, TorchferryError) as error:
        raise ValueError(error) from None


def _lines_of(file: str, cell: int | None, text: str) -> list[Line]:
    if not _MAY_NAME_CUDA.search(text):
        return []
    rows = text.split("\n")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse(text)
    found = uses_in(tree, [number for number, row in enumerate(rows, 1) if _MAY_NAME_CUDA.search(row)])
    return [Line(file, cell, use.node.lineno, rows[use.node.lineno - 1].strip(), use) for use in found]


def uses_in(node: ast.AST, lines: list[int] | None = None, guard: ast.AST | None = None) -> Iterator[Use]:
    """Yield the uses of CUDA in a node. Only the parts that touch `lines` are looked at, for speed."""
    if lines is not None and isinstance(node, ast.expr | ast.stmt):
        after = bisect.bisect_left(lines, node.lineno)
        if after == len(lines) or lines[after] > (node.end_lineno or 0):
            return
    is_a_test = isinstance(node, ast.If | ast.IfExp) and _ASKS.search(ast.unparse(node.test))
    guard = node if is_a_test else guard
    if isinstance(node, ast.expr | ast.stmt):
        yield from (Use(found, operator, guard, fails_here) for found, operator, fails_here in _uses_at(node))
    handlers = node.handlers if isinstance(node, ast.Try) else []
    for child in ast.iter_child_nodes(node):
        is_tried = isinstance(child, ast.Import | ast.ImportFrom) or any(map(_names_errors, handlers))
        is_guarded = handlers and child in getattr(node, "body", ()) and is_tried
        yield from uses_in(child, lines, node if is_guarded else guard)


def _names_errors(handler: ast.ExceptHandler) -> bool:
    return bool(re.search(r"AssertionError|RuntimeError|ImportError", ast.unparse(handler.type or ast.Pass())))


def _uses_at(node: ast.expr | ast.stmt) -> Iterator[tuple[ast.expr | ast.stmt, str, bool]]:
    match node:
        case ast.Import() | ast.ImportFrom(level=0):
            modules = [node.module or ""] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
            packages = {module.partition(".")[0] for module in modules} & ONLY_FOR_CUDA
            yield from ((node, f"import {package}", True) for package in sorted(packages))
        case ast.Call(func=ast.Attribute(attr="cuda")):
            yield node, "Tensor.cuda", True
        case ast.Call() if (name := ast.unparse(node.func)).startswith("torch.cuda.") and "(" not in name:
            if name.rpartition(".")[2] not in _HARMLESS:
                yield node, name, ".amp." not in name
        case ast.Call() if any(map(_is_a_device, [*node.args, *(each.value for each in node.keywords)])):
            is_a_move = getattr(node.func, "attr", "") in ("to", "type", "init_process_group")
            is_made_there = ast.unparse(node.func).startswith("torch.") and any(
                e.arg == "device" for e in node.keywords
            )
            if getattr(node.func, "attr", "") not in ("startswith", "endswith", "find", "replace", "split"):
                yield node, "Tensor.to", is_a_move or is_made_there
        case ast.Call(func=ast.Attribute(attr="to"), args=[ast.Call(args=[inner, *_]), *_]) if _is_a_device(inner):
            yield node, "Tensor.to", True
        case ast.Assign(value=value) | ast.AnnAssign(value=value) | ast.Return(value=value) | ast.IfExp(body=value):
            if value is not None and _is_a_device(value):
                yield value, "cuda", False
        case ast.FunctionDef(args=given):
            yield from (
                (each, "cuda", False) for each in [*given.defaults, *given.kw_defaults] if each and _is_a_device(each)
            )


def _is_a_device(node: ast.expr) -> bool:
    if isinstance(node, ast.Attribute):
        return bool(_DEVICE.fullmatch(ast.unparse(node)))
    first = node.values[0] if isinstance(node, ast.JoinedStr) and node.values else node
    return isinstance(first, ast.Constant) and isinstance(first.value, str) and bool(_DEVICE.fullmatch(first.value))
