"""Finding the generators that a data set, a sampler or a collating function can reach."""

from __future__ import annotations

import functools
import types
from collections.abc import Iterable
from typing import Any

from torchferry.checkpoint.runs.loaders import generators
from torchferry.findings import callsite
from torchferry.tensors import nests, objects

# A longer container is taken for the data itself. Walking it would be slow, and copy it into each forked worker.
_MOST_ITEMS_WALKED = 1000


def held_by(roots: dict[str, Any], saved: dict[str, Any] | None = None) -> generators.Generators:
    """Return by path the generators in these objects' attributes, and in the globals that the script's own code names.

    One that is in `saved`, and that an object would make at its first use, is made and given to it.
    """
    found: generators.Generators = {}
    holders: dict[str, Any] = {}
    seen: dict[int, Any] = {}
    pending = list(reversed(roots.items()))
    while pending:
        path, node = pending.pop()
        if id(node) not in seen:
            seen[id(node)] = holders[path] = node
            if generators.is_generator(node):
                found[path] = node
            else:
                pending += [
                    (f"{path}.{step}", value) for step, value in _inside(node) if type(value) not in nests.ATOMS
                ]
    for path in (saved or {}).keys() - found.keys():
        above, _, name = path.rpartition(".")
        holder = holders.get(above)
        store = holder.__globals__ if isinstance(holder, types.FunctionType) else getattr(holder, "__dict__", holder)
        if saved and isinstance(store, dict) and store.get(name) is None:
            found[path] = store[name] = generators.new_for(saved[path])
    return found


def _inside(node: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(node, dict | list | tuple):
        return (nests.children(node) or ()) if len(node) <= _MOST_ITEMS_WALKED else ()
    if isinstance(node, types.FunctionType):
        return _named_by(node) if callsite.is_own_file(node.__code__.co_filename) else ()
    if isinstance(node, type):
        return [item for base in _own_bases(node) for item in vars(base).items()]
    links = (
        objects.read_attributes(node, ("__self__", "__func__", "func", "args", "keywords")) if callable(node) else []
    )
    return [*(objects.attributes(node) or ()), *links, ("__class__", type(node))]


def _named_by(function: types.FunctionType) -> list[tuple[Any, Any]]:
    code, cells = function.__code__, function.__closure__ or ()
    found = [(name, function.__globals__.get(name)) for name in _global_names(code)]
    for name, cell in zip(code.co_freevars, cells, strict=True):
        found += [(name, value) for _, value in objects.read_attributes(cell, ["cell_contents"])]
    return [*found, ("__defaults__", function.__defaults__)]


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> list[str]:
    inner = (name for const in code.co_consts if isinstance(const, types.CodeType) for name in _global_names(const))
    return [*code.co_names, *inner]


@functools.lru_cache(maxsize=1024)
def _own_bases(kind: type) -> list[type]:
    return list(filter(objects.is_own, kind.__mro__))
