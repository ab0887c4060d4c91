"""The globals of the script's own modules that a worker would look up: functions, classes, and what they read."""

from __future__ import annotations

import dis
import gc
import itertools
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torchferry.findings import callsite

Scope = dict[str, Any]

# The work may hold a whole data set, so the search samples containers and takes the nearest objects first.
_MOST_PARTS = 256
_MOST_OBJECTS = 20_000


def is_own(scope: Scope) -> bool:
    return callsite.is_own_file(scope["__file__"]) if scope.get("__file__") else scope.get("__name__") == "__main__"


def used_by(work: list[Any]) -> Iterator[tuple[Scope, str]]:
    """Yield each of the script's own globals that can be reached from `work`, as its module's scope and its name."""
    seen: dict[int, Any] = {}
    waiting = deque(work)
    while waiting and len(seen) < _MOST_OBJECTS:
        value = waiting.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        waiting.extend(_parts_of(value))
        for scope, name in _looked_up_by(value):
            yield scope, name
            found = scope.get(name)
            waiting.append(found)
            if isinstance(value, FunctionType) and isinstance(found, type):  # which the worker may call
                waiting.extend(vars(base).get("__init__") for base in found.__mro__)


def _parts_of(value: Any) -> Iterable[Any]:
    kind = type(value)  # unlike `isinstance`, this wakes no lazy proxy
    if issubclass(kind, ModuleType):
        return ()
    if kind is FunctionType:
        return value.__closure__, value.__defaults__, value.__kwdefaults__
    if issubclass(kind, type):
        members = vars(value).items() if is_own(_scope_of(value)) else ()
        return *value.__bases__, *(member for name, member in members if name != "__init__")
    return kind, *itertools.islice(filter(gc.is_tracked, gc.get_referents(value)), _MOST_PARTS)


def _scope_of(kind: type) -> Scope:
    return getattr(sys.modules.get(getattr(kind, "__module__", "")), "__dict__", {})


def _looked_up_by(value: Any) -> Iterator[tuple[Scope, str]]:
    is_a_function = type(value) is FunctionType
    if not (is_a_function or issubclass(type(value), type)):
        return
    scope = value.__globals__ if is_a_function else _scope_of(value)
    if is_own(scope):
        yield scope, value.__qualname__.partition(".")[0]
        yield from _read_by(value.__code__, scope) if is_a_function else ()


def _read_by(code: CodeType, scope: Scope) -> Iterator[tuple[Scope, str]]:
    """Yield the globals that code reads, in lambdas and comprehensions too, following `a.b.c` through own modules."""
    owner: Scope | None = None
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            owner = scope
        elif step.opname == "EXTENDED_ARG":
            continue
        elif owner is None or step.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            owner = None
            continue
        yield owner, step.argval
        found = owner.get(step.argval)
        owner = vars(found) if type(found) is ModuleType and is_own(vars(found)) else None
    for inner in code.co_consts:
        yield from _read_by(inner, scope) if isinstance(inner, CodeType) else ()
