"""Following a value back, by name, to the places in the project where it is written down."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torchferry.check.editing.calls import argument, method_of
from torchferry.check.editing.project import Project
from torchferry.check.editing.source import Source

_MOST_STEPS = 6


class Place(NamedTuple):
    source: Source
    node: ast.expr


def of(project: Project, start: Place) -> list[Place]:
    """Return every expression that may be the value, nearest first. Some may not be: the next run tells."""
    found, front = {start: None}, [start]
    for _ in range(_MOST_STEPS):
        front = list(dict.fromkeys(new for place in front for new in _one_step(project, place) if new not in found))
        found.update(dict.fromkeys(front))
    return list(found)


def matching(project: Project, start: Place, is_it: Callable[[Source, ast.expr], object]) -> list[Place]:
    """Return the value's origins that satisfy `is_it`, and that a test of CUDA does not already guard."""
    return [place for place in of(project, start) if is_it(*place) and not is_guarded(*place)]


def is_guarded(source: Source, node: ast.AST) -> bool:
    tests = (ast.unparse(each.test) for each in source.around(node) if isinstance(each, ast.If | ast.IfExp))
    return any("cuda.is_available" in test or "cuda.device_count" in test for test in tests)


def _one_step(project: Project, place: Place) -> Iterator[Place]:
    source, node = place
    match node:
        case ast.IfExp(body=body, orelse=orelse):
            yield from (Place(source, body), Place(source, orelse))
        case ast.BoolOp(values=values):
            yield from (Place(source, value) for value in values)
        case ast.Call(args=[inner]) if source.dotted(node.func) == "torch.device" or ast.unparse(node.func) == "str":
            yield Place(source, inner)
        case ast.Call(args=[_, default]) if method_of(node) in ("get", "getenv"):
            yield Place(source, default)
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            yield from _returned_by(project, name)
        case ast.Name(id=name):
            yield from _bound_to(project, source, node, name)
        case ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(value=str(name))):
            yield from _fields_named(project, name)


def _returned_by(project: Project, name: str) -> Iterator[Place]:
    for source in project:
        for node in source.all(ast.Return):
            if node.value and getattr(source.scope_of(node), "name", "") == name:
                yield Place(source, node.value)


def _assignments(source: Source) -> Iterator[tuple[ast.expr, ast.expr]]:
    for plain in source.all(ast.Assign):
        yield from ((target, plain.value) for target in plain.targets)
    yield from ((typed.target, typed.value) for typed in source.all(ast.AnnAssign) if typed.value)


def _bound_to(project: Project, source: Source, node: ast.expr, name: str) -> Iterator[Place]:
    assigned = [value for target, value in _assignments(source) if getattr(target, "id", "") == name]
    for scope in source.around(node):
        here = [Place(source, value) for value in assigned if source.scope_of(value) is scope]
        yield from here
        if isinstance(scope, ast.FunctionDef) and name in _parameters(scope):
            yield from _passed_as(project, source, scope, name)
            return
        if here:
            return
    if name in source.imports or "*" in source.imports:
        yield from _fields_named(project, source.imports.get(name, name).rpartition(".")[2])


def _parameters(function: ast.FunctionDef) -> dict[str, ast.expr | None]:
    """Map each of a function's named parameters to its default, or None."""
    given = function.args
    ordered = [*given.posonlyargs, *given.args]
    defaults = [*[None] * (len(ordered) - len(given.defaults)), *given.defaults, *given.kw_defaults]
    return dict(zip((each.arg for each in [*ordered, *given.kwonlyargs]), defaults, strict=True))


def _passed_as(project: Project, source: Source, function: ast.FunctionDef, name: str) -> Iterator[Place]:
    parameters, owner = _parameters(function), source.scope_of(function)
    if default := parameters[name]:
        yield Place(source, default)
    position = [each for each in parameters if each not in ("self", "cls")]
    called = getattr(owner, "name", "") if function.name == "__init__" else function.name
    for caller in project:
        for call in caller.all(ast.Call):
            is_it = name in position and called in (method_of(call), getattr(call.func, "id", None))
            if is_it and (value := argument(call, name, position.index(name))):
                yield Place(caller, value)


def _fields_named(project: Project, name: str) -> Iterator[Place]:
    """Yield the values given to a name as an attribute, a setting of a module, class or dictionary, or an option."""
    for source in project:
        for target, value in _assignments(source):
            is_a_setting = getattr(target, "id", "") == name and not isinstance(source.scope_of(value), ast.FunctionDef)
            if is_a_setting or getattr(target, "attr", "") == name:
                yield Place(source, value)
        for table in source.all(ast.Dict):
            pairs = zip(table.keys, table.values, strict=True)
            yield from (Place(source, value) for key, value in pairs if getattr(key, "value", None) == name)
        for call in source.all(ast.Call):
            flags = [str(getattr(each, "value", "")).lstrip("-").replace("-", "_") for each in call.args]
            is_the_option = method_of(call) == "add_argument" and name in flags
            is_a_record = ast.unparse(call.func).lower().endswith(("dict", "namespace", "config"))
            if given := argument(call, "default") if is_the_option else argument(call, name) if is_a_record else None:
                yield Place(source, given)
