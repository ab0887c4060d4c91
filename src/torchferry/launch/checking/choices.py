"""Finding, in source, each choice between CUDA and the CPU that passes MPS over."""

from __future__ import annotations

import ast
import copy
import re
from collections.abc import Iterator
from typing import NamedTuple

_ASKS_FOR_CUDA = re.compile(r"(torch\.)?cuda\.(is_available\(\)|device_count\(\)( > 0| >= 1| != 0)?)")
_IS_THERE_A_GPU = re.compile(r"(\w+\.)?cuda\.(is_available\(\)|device_count\(\) (> 0|>= 1|!= 0))")
_ASKS_FOR_MPS = re.compile(r"mps\b.*is_(available|built)|(?i:(has|is|use)_mps|mps_available)|torch\.accelerator")
# What `--fix` writes for other findings. It does not show that a choice nearby passes MPS over on purpose.
_FROM_A_FIX = re.compile(
    r"(RUN_)?DEVICE(_\d+)? = 'cuda' if .* else 'mps' if .*|if 'cuda' in str\(.*:\n.*|assert .*|if .*:\n +raise .*"
)
_NAMES_A_GPU = re.compile(r"((torch\.)?device\()?f?['\"](cuda|gpu)\b")
# A choice that is only passed to one of these places no work.
_PLACES_NOTHING = re.compile(r"(?i)print|log|autocast|scaler|\.format$|\.(info|debug|warning|write)$")
_Scope = ast.Module | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class Choice(NamedTuple):
    node: ast.IfExp | ast.If
    cpu: ast.Constant  # the "cpu" that is chosen
    would_take_gpu: ast.expr  # the test, as it would come out if CUDA were here


def asks_for_cuda(node: ast.expr) -> bool:
    """Return whether an expression is true just where there is a GPU."""
    return isinstance(node, ast.Call | ast.Compare) and bool(_IS_THERE_A_GPU.fullmatch(ast.unparse(node)))


def may_be_in(source: str) -> bool:
    return "cpu" in source and ("is_available" in source or "device_count" in source)


def find(tree: ast.Module) -> Iterator[Choice]:
    for scope in (node for node in ast.walk(tree) if isinstance(node, _Scope)):
        nodes = list(_nodes_of(scope))
        others = _in_place_of_else([scope, *nodes])
        choices = list(filter(None, (_as_choice(node, others, nodes, tree) for node in nodes)))
        if choices and not _considers_mps(nodes):
            yield from choices


def _considers_mps(nodes: list[ast.AST]) -> bool:
    fixes = (node for node in nodes if isinstance(node, ast.stmt) and _FROM_A_FIX.fullmatch(ast.unparse(node)))
    aside = {part for node in fixes for part in ast.walk(node)}
    tests = (node for node in nodes if isinstance(node, ast.Call | ast.Name | ast.Attribute) and node not in aside)
    return any(_ASKS_FOR_MPS.search(ast.unparse(getattr(test, "func", test))) for test in tests)


def _nodes_of(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        is_passed_over = (
            isinstance(child, _Scope | ast.JoinedStr)
            or (isinstance(child, ast.keyword) and child.arg == "map_location")
            or (isinstance(child, ast.Call) and _PLACES_NOTHING.search(ast.unparse(child.func)))
        )
        if not is_passed_over:
            yield child
            yield from _nodes_of(child)
        elif isinstance(child, ast.FunctionDef):  # its defaults are evaluated out here
            yield from _nodes_of(child.args)


def _as_choice(
    node: ast.AST, others: dict[ast.If, list[ast.stmt]], nodes: list[ast.AST], tree: ast.Module
) -> Choice | None:
    if isinstance(node, ast.IfExp):
        pairs = [(node.body, node.orelse)]
    elif isinstance(node, ast.If):
        first, second = _values_in(node.body), _values_in(node.orelse or others[node])
        pairs = [(first[target], second[target]) for target in first if target in second]
    else:
        return None
    for if_true, if_false in pairs:
        for gpu, other, is_flipped in ((if_true, if_false, False), (if_false, if_true, True)):
            cpu = _cpu_in(other)
            if cpu and _NAMES_A_GPU.match(ast.unparse(gpu)) and (test := _with_cuda(node.test, nodes, tree)):
                return Choice(node, cpu, ast.UnaryOp(ast.Not(), test) if is_flipped else test)
    return None


def _in_place_of_else(holders: list[ast.AST]) -> dict[ast.If, list[ast.stmt]]:
    """Map each `if` to what may stand for its `else`: the default set just before it, or the `return` just after."""
    others = {}
    fields = (getattr(each, field, None) for each in holders for field in ("body", "orelse", "finalbody"))
    for block in (each for each in fields if isinstance(each, list)):
        for position, node in enumerate(block):
            if isinstance(node, ast.If):
                before, after = block[max(position - 1, 0) : position], block[position + 1 : position + 2]
                others[node] = after if isinstance(node.body[-1], ast.Return) else before
    return others


def _values_in(body: list[ast.stmt]) -> dict[str, ast.expr]:
    values = {ast.unparse(each.targets[0]): each.value for each in body if isinstance(each, ast.Assign)}
    match body[-1:]:
        case [ast.Return(value=ast.expr() as value)]:
            values["return"] = value
    return values


def _cpu_in(node: ast.expr) -> ast.Constant | None:
    match node:
        case ast.Constant(value="cpu"):
            return node
        case ast.Call(args=[inner], keywords=[]) if ast.unparse(node.func) in ("torch.device", "device"):
            return _cpu_in(inner)
    return None


def _with_cuda(test: ast.expr, nodes: list[ast.AST], tree: ast.Module) -> ast.expr | None:
    """Return the test as if CUDA were here, or None if it does not ask. A variable set once stands for its value."""
    asked = []

    def definition_of(name: str) -> ast.expr | None:
        def values(among: list[ast.AST]) -> list[ast.expr]:
            return [n.value for n in among if isinstance(n, ast.Assign) and name in map(ast.unparse, n.targets)]

        found = values(nodes) or [v for v in values(list(tree.body)) if _ASKS_FOR_CUDA.fullmatch(ast.unparse(v))]
        return found[0] if len(found) == 1 and _ASKS_FOR_CUDA.search(ast.unparse(found[0])) else None

    def answered(node: ast.expr, may_look_up: bool = True) -> ast.expr:
        if _ASKS_FOR_CUDA.fullmatch(text := ast.unparse(node)):
            asked.append(node)
            return ast.Constant(True)
        if isinstance(node, ast.BoolOp):
            return ast.BoolOp(node.op, [answered(value, may_look_up) for value in node.values])
        if isinstance(node, ast.UnaryOp):
            return ast.UnaryOp(node.op, answered(node.operand, may_look_up))
        definition = definition_of(text) if may_look_up else None
        return answered(definition, may_look_up=False) if definition else copy.deepcopy(node)

    result = answered(test)
    return result if asked else None
