"""A test of a tensor's device that only decides whether to move it, as in `if x.device != y.device: x = x.to(...)`.

The real device would skip a copy that CUDA makes, so such a test is answered as on CUDA.
"""

from __future__ import annotations

import ast
import linecache
import re
from collections.abc import Iterator
from types import FrameType
from typing import TypeGuard

import torch

from torchferry.cuda import sides
from torchferry.findings import callsite, sites

_MAY_HAVE_A_GUARD = re.compile(r"\.device\b.*([!=]=| in )|[!=]=.*\.device\b")
_NAMES_A_TYPE = re.compile(r"dtype|torch\.(b?float|half|double|u?int|long|bool)")
_TRIVIAL = (ast.Assign, ast.Return, ast.Pass, ast.Continue, ast.Name, ast.Attribute, ast.Subscript, ast.Constant)


class ComparedDevice:
    """A tensor's device inside such a test, which only compares it, its type or its name."""

    def __init__(self, real: torch.device, is_on_gpu: bool, index: int) -> None:
        self._real, self._is_on_gpu = real, is_on_gpu
        self._shown = torch.device("cuda", index) if is_on_gpu else real
        self.type = self._shown.type

    def __str__(self) -> str:
        return str(self._shown)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, ComparedDevice):
            return self._shown == other._shown
        if sides.is_side(other):
            return self._real == other and self._is_on_gpu != (other is sides.HOST)
        return other in (self._shown, self._real)  # a library knows the GPU by the real device's name


class _Reads(dict[str, dict[int, dict[int, bool]]]):
    """By file, line and end column: whether that `.device` is in a guard. Only lines with a guard are listed."""

    def __missing__(self, filename: str) -> dict[int, dict[int, bool]]:
        lines = self[filename] = {}
        if callsite.is_own_file(filename) and any(map(_MAY_HAVE_A_GUARD.search, linecache.getlines(filename))):
            tree = callsite.syntax_tree(filename)
            guarding = {read for test in _tests_of_moves(tree) for read in _compared_devices(test)}
            lines.update({read.end_lineno or 0: {} for read in guarding})
            for read in ast.walk(tree):
                if _is_a_device(read) and (line := read.end_lineno or 0) in lines:
                    lines[line][sites.column(filename, line, read.end_col_offset or 0)] = read in guarding
        return lines


READS = _Reads()


def is_read_in_a_guard(frame: FrameType) -> bool:
    """Python 3.10 knows no columns, so there every `.device` on the line must be in one."""
    reads = READS[frame.f_code.co_filename].get(frame.f_lineno)
    if not reads:
        return False
    end = sites.span(frame.f_code, frame.f_lasti)[2]
    return all(reads.values()) if end is None else reads.get(end, False)


def _tests_of_moves(tree: ast.Module) -> Iterator[ast.expr]:
    for node in ast.walk(tree):
        if isinstance(node, ast.IfExp) and _only_moves([node.body, node.orelse]):
            yield node.test
        for _, block in ast.iter_fields(node):
            for position, branch in enumerate(block if isinstance(block, list) else ()):
                if isinstance(branch, ast.If):
                    leaves_early = isinstance(branch.body[-1], ast.Return | ast.Continue) and not branch.orelse
                    otherwise = block[position + 1 :] if leaves_early else branch.orelse
                    if _only_moves([*branch.body, *otherwise]):
                        yield branch.test


def _only_moves(steps: list[ast.AST]) -> bool:
    """Any other work in a branch for CUDA might need the real thing."""
    calls = [[node for node in ast.walk(step) if isinstance(node, ast.Call)] for step in steps]
    are_simple = all(found or isinstance(step, _TRIVIAL) for step, found in zip(steps, calls, strict=True))
    called = [call for found in calls for call in found]
    return are_simple and any(map(_is_a_move, called)) and all(_is_a_move(c) or _is_plain(c) for c in called)


def _is_a_move(call: ast.Call) -> bool:
    if _name_of(call) == "to":
        first = [*call.args, *call.keywords][:1]
        return any(not _NAMES_A_TYPE.search(ast.unparse(argument)) for argument in first)
    return _name_of(call) in ("cpu", "cuda")


def _is_plain(call: ast.Call) -> bool:
    return _name_of(call) in ("detach", "clone", "contiguous", "numpy", "device", "isinstance", "append")


def _name_of(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _compared_devices(test: ast.expr) -> Iterator[ast.expr]:
    for comparison in ast.walk(test):
        if not isinstance(comparison, ast.Compare) or _is_meant_for_another_device(comparison):
            continue
        is_equality = all(isinstance(operator, ast.Eq | ast.NotEq) for operator in comparison.ops)
        for value in (comparison.left, *comparison.comparators):
            if isinstance(value, ast.Attribute) and value.attr == "type":
                value = value.value
            elif isinstance(value, ast.Call) and _name_of(value) == "str" and value.args:
                value = value.args[0]
            elif not is_equality:
                continue
            if _is_a_device(value):
                yield value


def _is_meant_for_another_device(comparison: ast.Compare) -> bool:
    """The script's own workaround for a Mac must still be taken."""
    text = ast.unparse(comparison)
    return ("mps" in text or "xpu" in text) and "cuda" not in text


def _is_a_device(node: ast.AST) -> TypeGuard[ast.Attribute]:
    return isinstance(node, ast.Attribute) and node.attr == "device"
