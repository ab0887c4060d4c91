"""Reading the parts of a call in source."""

from __future__ import annotations

import ast


def method_of(call: ast.AST | None) -> str:
    return call.func.attr if isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute) else ""


def receiver_of(call: ast.Call) -> ast.expr:
    assert isinstance(call.func, ast.Attribute)
    return call.func.value


def argument(call: ast.Call, name: str, position: int | None = None) -> ast.expr | None:
    named = next((keyword.value for keyword in call.keywords if keyword.arg == name), None)
    if named is None and position is not None and position < len(call.args):
        return None if any(isinstance(each, ast.Starred) for each in call.args) else call.args[position]
    return named


def has_unpacking(call: ast.Call) -> bool:
    return any(isinstance(each, ast.Starred) for each in call.args) or any(not each.arg for each in call.keywords)


def is_plain(node: ast.expr) -> bool:
    """Return whether an expression can be evaluated twice without harm."""
    match node:
        case ast.Name() | ast.Constant():
            return True
        case ast.Attribute(value=value) | ast.Subscript(value=value, slice=ast.Constant(value=str())):
            return is_plain(value)
    return False
