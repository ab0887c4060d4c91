"""Rewriting a kernel's source so that Python gives each construct the meaning that Triton's compiler gives it.

The rewritten code calls the methods of a `Language`. Triton's own rewriter leaves `and`, `not`, `min` and a loop's
counter to Python, which is silently wrong, and writes its own globals into the kernel's module.
"""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from typing import Any

from torchferry._patch.interceptor import Function

_LANGUAGE = "_torchferry_language"


@functools.cache
def factory(function: Any, source: str | None) -> Function:
    """Return a function from a `Language` to the kernel in Python. `source` is Triton's, which generators edit."""
    lines, first_line = inspect.getsourcelines(function)
    definition: Any = ast.parse(source or textwrap.dedent("".join(lines))).body[0]
    def_line = first_line + next(number for number, line in enumerate(lines) if line.lstrip().startswith("def "))
    ast.increment_lineno(definition, def_line - definition.lineno)
    definition.decorator_list, definition.returns, definition.args.defaults = [], None, []
    for node in ast.walk(definition.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    captured = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    module: Any = ast.parse(f"def factory({', '.join([_LANGUAGE, *captured])}): return {definition.name}")
    module.body[0].body.insert(0, _Rewriter().visit(definition))
    names: dict[str, Any] = {}
    exec(compile(ast.fix_missing_locations(module), function.__code__.co_filename, "exec"), function.__globals__, names)

    def make(language: Any) -> Function:
        rewritten = names["factory"](language, *(cell.cell_contents for cell in captured.values()))
        rewritten.__defaults__ = function.__defaults__
        return rewritten

    return make


def _ask(method: str, place: ast.AST, *args: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(_LANGUAGE, ast.Load()), method, ast.Load())
    return ast.copy_location(ast.Call(function, list(args), []), place)


def _plain(node: ast.expr) -> ast.expr:
    return node if isinstance(node, ast.Constant | ast.BinOp) else _ask("plain", node, node)


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._constants: set[str] = set()

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.func, ast.Attribute):
            node.func = _ask("member", node, node.func.value, ast.Constant(node.func.attr))
        else:
            node.func = _ask("function", node, node.func)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        is_read = node.attr == "value" and isinstance(node.ctx, ast.Load)
        return _ask("value_of", node, node.value) if is_read else node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        target = node.targets[0]
        if not (isinstance(target, ast.Name) and target.id in self._constants):
            node.value = _ask("variables" if isinstance(target, ast.Tuple) else "variable", node, node.value)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        is_constant = "constexpr" in ast.unparse(node.annotation)
        self.generic_visit(node)
        if node.value is not None:
            node.value = _ask("plain" if is_constant else "variable", node, node.value)
        elif is_constant:
            self._constants.add(ast.unparse(node.target))
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        node.left, node.right = _plain(node.left), _plain(node.right)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        node.left, node.comparators = _plain(node.left), [_plain(other) for other in node.comparators]
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        self.generic_visit(node)
        return _ask("negation", node, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        self.generic_visit(node)
        operands = [ast.Lambda(ast.arguments([], [], None, [], [], None, []), value) for value in node.values]
        return _ask("connect", node, ast.Constant(isinstance(node.op, ast.Or)), *operands)

    def visit_If(self, node: ast.If | ast.IfExp | ast.While) -> ast.AST:
        self.generic_visit(node)
        node.test = _ask("truth", node.test, node.test)
        return node

    visit_IfExp = visit_While = visit_If

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        self.generic_visit(node)
        return ast.copy_location(ast.Expr(_ask("check", node, node.test, node.msg or ast.Constant(""))), node)
