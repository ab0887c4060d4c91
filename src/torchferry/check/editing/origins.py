"""Following a value back, by name, to the places in the project where it is written down."""

from __future__ import annotations

import ast
import collections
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


def only_kind(project: Project, start: Place, kind_of: Callable[[Source, ast.expr], str | None]) -> str | None:
    """Return the kind of a value, also through variables, if they can hold no other."""
    places = of(project, start)
    kinds = {kind_of(*place) for place in places if kind_of(*place) or not isinstance(place.node, ast.Name)}
    return kinds.pop() if len(kinds) == 1 else None


def is_guarded(source: Source, node: ast.AST) -> bool:
    tests = (ast.unparse(each.test) for each in source.around(node) if isinstance(each, ast.If | ast.IfExp))
    return any(
        asked in test for test in tests for asked in ("cuda.is_available", "cuda.device_count", "DEVICE == 'cuda'")
    )


def is_its_test(node: ast.IfExp) -> bool:
    """Return whether a conditional is `True if test else False`."""
    return getattr(node.body, "value", None) is True and getattr(node.orelse, "value", None) is False


def _one_step(project: Project, place: Place) -> Iterator[Place]:
    source, node = place
    match node:
        case ast.IfExp(test=test) if is_its_test(node):
            yield Place(source, test)
        case ast.Constant(value=True) if isinstance(holder := source.parent(source.parent(node) or node), ast.If):
            yield from [Place(source, holder.test)] * (source.parent(node) in holder.body)
        case ast.IfExp(body=body, orelse=orelse):
            yield from (Place(source, body), Place(source, orelse))
        case ast.BoolOp(values=values):
            yield from (Place(source, value) for value in values)
        case ast.Call(args=[inner]) if source.dotted(node.func) == "torch.device" or ast.unparse(node.func) in (
            "str",
            "bool",
        ):
            yield Place(source, inner)
        case ast.Call(args=[_, default]) if method_of(node) in ("get", "getenv"):
            yield Place(source, default)
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            yield from _returned_by(project, name)
        case ast.Name(id=name):
            yield from _bound_to(project, source, node, name)
        case ast.Attribute() if source.dotted(node).startswith("torch."):
            return  # it is no field of the project's, whatever its name
        case ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(value=str(name))):
            yield from _fields_named(project, name)


def _returned_by(project: Project, name: str) -> list[Place]:
    return project.once(_returns).get(name, [])


def _returns(project: Project) -> dict[str, list[Place]]:
    found = collections.defaultdict(list)
    for source in project:
        for node in (each for each in source.all(ast.Return) if each.value):
            found[getattr(source.scope_of(node), "name", "")].append(Place(source, node.value))  # type: ignore[arg-type]
    return found


def _variables(project: Project) -> dict[tuple[ast.AST, str], list[Place]]:
    found: dict[tuple[ast.AST, str], list[Place]] = collections.defaultdict(list)
    for source in project:
        for target, value in _assignments(source):
            scope, name = source.scope_of(value), getattr(target, "id", "")
            is_global = any(name in each.names and source.scope_of(each) is scope for each in source.all(ast.Global))
            found[source.tree if is_global else scope, name].append(Place(source, value))
    return found


def _calls(project: Project) -> dict[str, list[tuple[Source, ast.Call]]]:
    found = collections.defaultdict(list)
    for source in project:
        for call in source.all(ast.Call):
            found[method_of(call) or getattr(call.func, "id", "")].append((source, call))
    return found


def _assignments(source: Source) -> Iterator[tuple[ast.expr, ast.expr]]:
    for plain in source.all(ast.Assign):
        for target in plain.targets:
            if isinstance(target, ast.Tuple) and isinstance(plain.value, ast.Tuple):
                yield from zip(target.elts, plain.value.elts, strict=False)
            else:
                yield target, plain.value
    yield from ((typed.target, typed.value) for typed in source.all(ast.AnnAssign) if typed.value)


def _bound_to(project: Project, source: Source, node: ast.expr, name: str) -> Iterator[Place]:
    for scope in source.around(node):
        here = project.once(_variables).get((scope, name), [])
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
    for caller, call in project.once(_calls).get(called, ()) if name in position else ():
        if value := argument(call, name, position.index(name)):
            yield Place(caller, value)


def _fields_named(project: Project, name: str) -> list[Place]:
    """Return the values given to a name as an attribute, a setting of a module, class or dictionary, or an option."""
    return project.once(_fields).get(name, [])


def _fields(project: Project) -> dict[object, list[Place]]:
    found: dict[object, list[Place]] = collections.defaultdict(list)
    for source in project:
        pairs: list[tuple[object, ast.expr | None]] = []
        for target, value in _assignments(source):
            is_a_setting = isinstance(target, ast.Name) and not isinstance(source.scope_of(value), ast.FunctionDef)
            pairs.append((getattr(target, "id" if is_a_setting else "attr", None), value))
        for table in source.all(ast.Dict):
            pairs += [
                (key.value, value)
                for key, value in zip(table.keys, table.values, strict=True)
                if isinstance(key, ast.Constant)
            ]
        for call in source.all(ast.Call):
            if method_of(call) == "add_argument":
                pairs += [
                    (str(getattr(e, "value", "")).lstrip("-").replace("-", "_"), argument(call, "default"))
                    for e in call.args
                ]
            elif (method_of(call) or getattr(call.func, "id", "")).lower().endswith(("dict", "namespace", "config")):
                pairs += [(each.arg, each.value) for each in call.keywords]
        for name, given in pairs:
            found[name] += [Place(source, given)] if given else []
    return found
