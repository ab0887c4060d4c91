"""Finding, in the script's source, where it tests a tensor's device and what the answer decides.

A *guard* only decides on a move, as in `if x.device != y.device: x = x.to(y.device)`.
"""

from __future__ import annotations

import ast
import dis
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType
from typing import NamedTuple, TypeGuard

from torchferry.findings import callsite, sites

_QUERIES = ("device", "is_cpu", "is_cuda")
_DEVICE_NAME = re.compile(r"'(cuda|cpu|mps|xpu)\b")
_NAMES_A_TYPE = re.compile(r"dtype|torch\.(b?float|half|double|u?int|long|bool)")
_TRIVIAL = (ast.Assign, ast.Return, ast.Pass, ast.Continue, ast.Name, ast.Attribute, ast.Subscript, ast.Constant)
_PORTABLE_CALLS = "detach clone contiguous numpy float pin_memory device isinstance append next parameters print"

Scope = list[ast.AST]  # the nodes of a module or function, without those of the functions inside it


class Read(NamedTuple):
    """What becomes of one `.device`, `.is_cpu` or `.is_cuda`."""

    names: frozenset[str] = frozenset()  # the device types that it is compared with
    is_only_compared: bool = False  # so that another object can take its place
    is_in_a_guard: bool = False
    is_then_uploaded: bool = False  # the guard's move takes this very tensor, and not to the host


class _Reads(dict[str, dict[int, dict[int, tuple[str, Read]]]]):
    """By file, line and end column, each with the name before its dot. Only lines with a test are listed."""

    def __missing__(self, filename: str) -> dict[int, dict[int, tuple[str, Read]]]:
        lines = self[filename] = {}
        if callsite.is_own_file(filename):
            scopes = [scope for scope in _scopes(callsite.syntax_tree(filename)) if any(map(_is_a_query, scope))]
            tested = dict(
                read for find in (_stored_and_tested, _tested, _in_guards) for scope in scopes for read in find(scope)
            )
            lines.update({node.end_lineno or 0: {} for node in tested})
            for node in itertools.chain(*scopes):
                if _is_a_query(node) and (line := node.end_lineno or 0) in lines:
                    end = sites.column(filename, line, node.end_col_offset or 0)
                    lines[line][end] = _last_name(node.value), tested.get(node, Read())
        return lines


READS = _Reads()


def running_read(frame: FrameType) -> Read | None:
    if not (reads := READS[frame.f_code.co_filename].get(frame.f_lineno)):
        return None
    if (end := sites.span(frame.f_code, frame.f_lasti)[2]) is not None:
        return reads[end][1] if end in reads else None
    # Python 3.10 knows no columns, so it may be any on the line that has the same name before its dot.
    owner = _name_loaded_before(frame.f_code, frame.f_lasti)
    candidates = [read for name, read in reads.values() if name == owner] or [read for _, read in reads.values()]
    names, *flags = zip(*candidates, strict=True)
    return Read(frozenset().union(*names), *map(all, flags))


@functools.lru_cache(maxsize=4096)
def _name_loaded_before(code: CodeType, offset: int) -> str:
    steps = [step for step in dis.get_instructions(code) if step.offset < offset and step.opname != "EXTENDED_ARG"]
    return str(steps[-1].argval) if steps and steps[-1].opname.startswith("LOAD_") else ""


def passes_a_fallback_name(frame: FrameType | None) -> bool:
    """Whether a "cpu" in the running call comes from a line like `kind = x.device.type if ... else "cpu"`."""
    return frame is not None and frame.f_lineno in _lines_with_a_fallback_name(frame.f_code.co_filename)


@functools.cache
def _lines_with_a_fallback_name(filename: str) -> set[int]:
    lines: set[int] = set()
    for scope in _scopes(callsite.syntax_tree(filename)):
        if not any(isinstance(node, ast.Attribute) and node.attr == "device" for node in scope):
            continue
        variables = {name for name, value in _assignments(scope) if _falls_back_to_cpu(value)}
        for call in (node for node in scope if isinstance(node, ast.Call)):
            values = [*call.args, *(keyword.value for keyword in call.keywords)]
            if any(_falls_back_to_cpu(value) or getattr(value, "id", None) in variables for value in values):
                lines.add(call.lineno)
    return lines


def _falls_back_to_cpu(value: ast.expr) -> bool:
    if not isinstance(value, ast.IfExp) or not _names_in(value.test):
        return False
    return any(getattr(arm, "value", None) == "cpu" for arm in (value.body, value.orelse))


def _tested(scope: Scope) -> Iterator[tuple[ast.expr, Read]]:
    """Outside assertions, whose failure is loud already."""
    asserted = {node for check in scope if isinstance(check, ast.Assert) for node in ast.walk(check)}
    for operand, node, names in _operands(scope):
        if _is_a_query(node) and node.attr != "is_cuda" and node not in asserted:
            yield node, Read(names, is_only_compared=operand is node and not names)


def _stored_and_tested(scope: Scope) -> Iterator[tuple[ast.expr, Read]]:
    """As in `device = weight.device`, and later `if device.type == "cuda"`."""
    stored = {name: node for name, value in _assignments(scope) if _is_a_query(node := _without_type(value))}
    for test, _steps in _branches(scope) if stored else ():
        for _, node, names in _operands(ast.walk(test)):
            if names and isinstance(node, ast.Name) and node.id in stored:
                yield stored[node.id], Read(names)


def _in_guards(scope: Scope) -> Iterator[tuple[ast.expr, Read]]:
    for test, steps in _branches(scope):
        if not (any(map(_is_a_query, ast.walk(test))) and (moves := _moves_alone(steps))):
            continue
        uploaded = {_moved_tensor(move) for move in moves if _name_of(move) != "cpu" and _names_in(move) != {"cpu"}}
        for _, node, names in _operands(ast.walk(test)):
            is_a_workaround = names & {"mps", "xpu"} and "cuda" not in names  # which must still be taken
            if _is_a_query(node) and not is_a_workaround:
                yield node, Read(names, True, True, ast.unparse(node.value) in uploaded)


def _operands(nodes: Iterable[ast.AST]) -> Iterator[tuple[ast.expr, ast.expr, frozenset[str]]]:
    """Each compared value, the same without `.type` or `str()`, and the device types that the comparison names."""
    for node in nodes:
        if _is_a_query(node) and node.attr != "device":
            yield node, node, frozenset([node.attr.removeprefix("is_")])
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "startswith":
            yield node.func.value, _without_type(node.func.value), _names_in(node)
        elif isinstance(node, ast.Compare):
            is_equality = all(isinstance(operator, ast.Eq | ast.NotEq) for operator in node.ops)
            for value in (node.left, *node.comparators):
                if (inner := _without_type(value)) is not value or is_equality or isinstance(value, ast.Name):
                    yield value, inner, _names_in(node)


def _without_type(value: ast.expr) -> ast.expr:
    if isinstance(value, ast.Attribute) and value.attr == "type":
        return value.value
    return value.args[0] if isinstance(value, ast.Call) and _name_of(value) == "str" and value.args else value


def _branches(scope: Scope) -> Iterator[tuple[ast.expr, list[ast.AST]]]:
    """Each test, with the steps that it chooses between."""
    for node in scope:
        if isinstance(node, ast.IfExp):
            yield node.test, [node.body, node.orelse]
        for _, block in ast.iter_fields(node):
            for position, branch in enumerate(block if isinstance(block, list) else ()):
                if isinstance(branch, ast.If):
                    leaves_early = isinstance(branch.body[-1], ast.Return | ast.Continue) and not branch.orelse
                    yield branch.test, [*branch.body, *(block[position + 1 :] if leaves_early else branch.orelse)]


def _moves_alone(steps: list[ast.AST]) -> list[ast.Call]:
    """Empty if the steps do other work too, which in a branch for CUDA might need the real thing."""
    moves = []
    for step in steps:
        calls = [node for node in ast.walk(step) if isinstance(node, ast.Call)]
        others = [call for call in calls if not _is_a_move(call)]
        if not (calls or isinstance(step, _TRIVIAL)) or any(_name_of(c) not in _PORTABLE_CALLS.split() for c in others):
            return []
        moves += [call for call in calls if call not in others]
    return moves


def _is_a_move(call: ast.Call) -> bool:
    if _name_of(call) != "to":
        return _name_of(call) in ("cpu", "cuda", "type_as")
    first = [*call.args, *(keyword for keyword in call.keywords if keyword.arg in ("device", None))][:1]
    return any(not _NAMES_A_TYPE.search(ast.unparse(argument)) for argument in first)


def _moved_tensor(move: ast.Call) -> str:
    node: ast.expr = move
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        node = node.func.value
    return ast.unparse(node)


def _scopes(tree: ast.Module) -> Iterator[Scope]:
    pending: list[ast.AST] = [tree]
    for root in pending:
        nodes = [root]
        for node in nodes:
            for child in ast.iter_child_nodes(node):
                (pending if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef) else nodes).append(child)
        yield nodes


def _assignments(scope: Scope) -> Iterator[tuple[str, ast.expr]]:
    for node in scope:
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            yield node.targets[0].id, node.value


def _names_in(node: ast.AST) -> frozenset[str]:
    texts = [part.value for part in ast.walk(node) if isinstance(part, ast.Constant) and isinstance(part.value, str)]
    return frozenset(_DEVICE_NAME.findall(repr(texts)))


def _name_of(call: ast.Call) -> str:
    return _last_name(call.func)


def _last_name(node: ast.expr) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _is_a_query(node: ast.AST) -> TypeGuard[ast.Attribute]:
    return isinstance(node, ast.Attribute) and node.attr in _QUERIES
