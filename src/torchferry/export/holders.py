"""Everything through which a model can reach a tensor, and putting other tensors there for a while."""

from __future__ import annotations

import collections
import contextlib
import functools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from torchferry import tensors
from torchferry.tensors import nests, objects
from torchferry.tensors.nests import Attribute
from torchferry.tensors.objects import UNRELATED_PACKAGES, package_of, read_attributes, slot_names

Items = list[tuple[Any, Any]]
Store = tuple[Callable[[], Items], Callable[[Items], None]]  # reads its items, and replaces them

_LINKS = {types.MethodType: ("__self__", "__func__"), types.FunctionType: ("__closure__",)}


def contents(node: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return a node's items as `tensors.contents` does, but also enter helper objects, closures and classes."""
    if isinstance(node, torch.Tensor | types.ModuleType) or package_of(type(node)) in UNRELATED_PACKAGES:
        return None
    items = tensors.contents(node)
    attributes = [item for read, _ in _attribute_stores(node) for item in read()]
    attributes += [(Attribute(name), getattr(node, name)) for name in _LINKS.get(type(node), ())]
    attributes += [(Attribute("__class__"), base) for base in type(node).__mro__ if _may_hold_state(base)]
    if items is None:
        return attributes if attributes or any(_attribute_stores(node)) else None
    # A module's or a wrapper's attributes are mostly its items over again.
    items = [(Attribute(step) if isinstance(node, torch.nn.Module) else step, value) for step, value in items]
    listed = {id(value) for _, value in items} | set(map(id, _registries(node)))
    return [*items, *(item for item in attributes if id(item[1]) not in listed)]


def _registries(node: Any) -> tuple[Any, ...]:
    if isinstance(node, torch.nn.Module):
        return node._parameters, node._buffers, node._modules
    return (node.data,) if isinstance(node, collections.UserDict | collections.UserList) else ()


def _may_hold_state(kind: type) -> bool:
    return package_of(kind) not in ("torch", "builtins") and (objects.is_own(kind) or bool(_class_state(kind)))


def _class_state(kind: type) -> Items:
    """Return a class's tensors and, unless it is a library's, its other data attributes."""
    # An import during the export may fill a library's tables, which must not be undone.
    is_own = objects.is_own(kind)
    return [
        (Attribute(name), value)
        for name, value in vars(kind).items()
        if issubclass(type(value), torch.Tensor)
        or (is_own and not name.startswith("__") and not callable(value) and not hasattr(type(value), "__get__"))
    ]


def _stores_of(node: Any) -> Iterator[Store]:
    """Yield a reader and a writer for each part of an object that can be edited in place."""
    if isinstance(node, dict | list | set | collections.deque):
        yield lambda: list(nests.children(node) or ()), functools.partial(_write_collection, node)
    yield from _attribute_stores(node)


def _attribute_stores(node: Any) -> Iterator[Store]:
    if isinstance(node, type):
        yield functools.partial(_class_state, node), functools.partial(_write_class, node)
        return
    if isinstance(node, functools.partial):
        yield lambda: read_attributes(node, ("func", "args", "keywords")), functools.partial(_write_partial, node)
    if names := slot_names(type(node)):
        yield lambda: read_attributes(node, names), functools.partial(_write_slots, node, names)
    if type(store := getattr(node, "__dict__", None)) is dict and not isinstance(node, types.MethodType):
        yield lambda: [(Attribute(k), v) for k, v in list(store.items())], functools.partial(_write_collection, store)


def _write_collection(store: Any, items: Items) -> None:
    store.clear()
    if isinstance(store, dict):
        for key, value in items:
            store[str(key) if isinstance(key, Attribute) else key] = value
    else:
        (store.update if isinstance(store, set) else store.extend)([value for _, value in items])


def _write_slots(node: Any, names: list[str], items: Items) -> None:
    for name in set(names) - dict(items).keys():
        with contextlib.suppress(AttributeError):
            object.__delattr__(node, name)
    for name, value in items:
        object.__setattr__(node, name, value)


def _write_partial(node: Any, items: Items) -> None:
    node.__setstate__((*(value for _, value in items), vars(node)))


def _write_class(kind: type, items: Items) -> None:
    for name in dict(_class_state(kind)).keys() - dict(items).keys():
        delattr(kind, name)
    for name, value in items:
        if name not in vars(kind) or vars(kind)[name] is not value:
            setattr(kind, name, value)


@contextlib.contextmanager
def using(model: torch.nn.Module, scratch: dict[int, torch.Tensor]) -> Iterator[None]:
    """Put the scratch tensors in the model. On exit, undo that and every assignment that `forward` made.

    Containers are edited in place, so that closures and hooks see the scratch tensors too.
    """
    editable: dict[int, Any] = {}

    def enter(node: Any) -> Iterable[tuple[Any, Any]] | None:
        items = contents(node)
        if items is not None and not isinstance(node, tuple | frozenset) and any(_stores_of(node)):
            editable[id(node)] = node
        editable.update((id(store), store) for store in _registries(node))
        return items

    for _ in nests.leaves(model, enter):
        pass
    swap = nests.Rebuilder(
        lambda leaf: scratch.get(id(leaf), leaf), lambda node: None if id(node) in editable else nests.children(node)
    )
    before = [(read, write, read()) for node in editable.values() for read, write in _stores_of(node)]
    try:
        for _, write, items in before:
            if not _are_same(swapped := [(step, swap(value)) for step, value in items], items):
                write(swapped)
        yield
    finally:
        for read, write, items in before:
            if not _are_same(read(), items):
                write(items)


def _are_same(first: Items, second: Items) -> bool:
    return len(first) == len(second) and all(
        (a[0] is b[0] or a[0] == b[0]) and a[1] is b[1] for a, b in zip(first, second, strict=True)
    )
