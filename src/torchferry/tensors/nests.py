"""Walking and rebuilding nests of containers and dataclasses."""

from __future__ import annotations

import copy
import dataclasses
from argparse import Namespace
from collections import UserDict, UserList, deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

ATOMS = frozenset({int, float, bool, str, bytes, complex, type(None)})


class Attribute(str):
    """A step in a path that is written `.name` rather than `[key]`."""

    __slots__ = ()


Path = tuple[Any, ...]
Inside = Callable[[Any], Iterable[tuple[Any, Any]] | None]  # as `children`


def path_text(path: Path) -> str:
    """Write a path as a person would: `model.blocks[1].weight`."""
    text = "".join(f".{step}" if isinstance(step, str) else f"[{step!r}]" for step in path)
    return text.removeprefix(".") or "the top-level object"


def name_some(names: Iterable[str], most: int = 8) -> str:
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")


def children(node: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return the (step, value) pairs inside a container, or None for a leaf."""
    if type(node) in ATOMS or isinstance(node, torch.Tensor):
        return None
    if isinstance(node, Mapping):
        return node.items()
    if isinstance(node, PackedSequence):
        # Its batch sizes must stay on the CPU.
        return [(Attribute(name), value) for name, value in node._asdict().items() if name != "batch_sizes"]
    if isinstance(node, list | tuple | set | frozenset | deque | UserList):
        return enumerate(node)
    if isinstance(node, SimpleNamespace | Namespace):
        return [(Attribute(name), value) for name, value in vars(node).items()]
    if dataclasses.is_dataclass(node) and not isinstance(node, type | torch.nn.Module):
        names = dict.fromkeys([*(field.name for field in dataclasses.fields(node)), *getattr(node, "__dict__", ())])
        return [(Attribute(name), getattr(node, name)) for name in names if hasattr(node, name)]
    return None


def operands(values: Iterable[Any]) -> list[torch.Tensor]:
    """Return the tensors among an operator's arguments, which nest only one list deep. Much faster than `leaves`."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [item for item in value if isinstance(item, torch.Tensor)]
    return found


def leaves(root: Any, inside: Inside = children) -> Iterator[tuple[Path, Any]]:
    """Yield each leaf with its path, leaving out containers' `ATOMS`. A shared container is entered once."""
    entered: dict[int, Any] = {}
    pending: list[tuple[Path, Any]] = [((), root)]
    while pending:
        path, node = pending.pop()
        if id(node) in entered:
            continue
        items = inside(node)
        if items is None:
            yield path, node
        else:
            entered[id(node)] = node
            pending += reversed([((*path, step), value) for step, value in items if type(value) not in ATOMS])


class Rebuilder:
    """Copies nests with their leaves replaced. Shared objects stay shared, and the original is not changed.

    Only the lists, dicts and other mutable containers whose ids are `in_place` are changed, and not copied.
    """

    def __init__(
        self, replace_leaf: Callable[[Any], Any], inside: Inside = children, in_place: Container[int] = ()
    ) -> None:
        self._replace_leaf, self._inside, self._in_place = replace_leaf, inside, in_place
        self._done: dict[int, tuple[Any, Any]] = {}

    def __call__(self, node: Any) -> Any:
        if type(node) in ATOMS:
            return node
        if id(node) not in self._done:
            items = self._inside(node)
            self._done[id(node)] = node, self._replace_leaf(node) if items is None else self._rebuild(node, list(items))
        return self._done[id(node)][1]

    def _rebuild(self, node: Any, items: list[tuple[Any, Any]]) -> Any:
        twin = _editable(node, copy.copy if id(node) not in self._in_place else lambda same: same)
        if twin is not None:
            self._done[id(node)] = node, twin  # before the children, which may lead back here
        values = [self(value) for _, value in items]
        changed = [(step, new) for (step, old), new in zip(items, values, strict=True) if new is not old]
        if not changed:
            return node
        if twin is None:
            return _construct(node, [step for step, _ in items], values)
        for step, value in changed:
            if isinstance(step, Attribute):
                object.__setattr__(twin, str(step), value)
            else:
                twin[step] = value
        return twin


def replace_marked(root: Any, mark: str, replace: Callable[[dict[str, Any]], Any]) -> Any:
    """Replace each dict that has the key `mark`."""

    def is_marked(node: Any) -> bool:
        return type(node) is dict and mark in node

    return Rebuilder(
        lambda leaf: replace(leaf) if is_marked(leaf) else leaf,
        lambda node: None if is_marked(node) else children(node),
    )(root)


def _editable(node: Any, make: Callable[[Any], Any]) -> Any:
    if isinstance(node, dict | UserDict | list | UserList | deque):
        return make(node)
    # A shallow copy of any other mapping could share its contents with the original.
    return None if isinstance(node, Mapping | tuple | set | frozenset) else make(node)


def _construct(node: Any, steps: list[Any], values: list[Any]) -> Any:
    kind: Any = type(node)
    if isinstance(node, PackedSequence):
        return node._replace(**dict(zip(steps, values, strict=True)))
    if isinstance(node, Mapping):
        return kind(dict(zip(steps, values, strict=True)))
    return kind._make(values) if hasattr(node, "_make") else kind(values)
