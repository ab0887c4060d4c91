"""The attributes of ordinary objects, which are no containers but may hold tensors, as a key-value cache does."""

from __future__ import annotations

import contextlib
import sys
import types
from collections import UserDict
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from torchferry.findings import callsite
from torchferry.tensors import nests
from torchferry.tensors.nests import ATOMS, Attribute

# Their objects hold no state of a model's, and other threads change them meanwhile.
UNRELATED_PACKAGES = ("logging", "threading", "queue", "multiprocessing", "concurrent", "asyncio")
_NOT_DATA = torch.Tensor | type | types.ModuleType | types.FunctionType | types.MethodType


def attributes(node: Any) -> list[tuple[Any, Any]] | None:
    """Return what is in an object's `__dict__` and slots, or None if it has nothing there that could be data."""
    if type(node) in ATOMS or isinstance(node, _NOT_DATA) or package_of(type(node)) in UNRELATED_PACKAGES:
        return None
    found = read_attributes(node, slot_names(type(node)))
    for _, store in read_attributes(node, ["__dict__"]):
        found += [(Attribute(name), value) for name, value in list(store.items())]
    # Reading another kind of mapping runs its code, which may load files or import modules.
    return [item for item in found if isinstance(item[1], dict | UserDict) or not isinstance(item[1], Mapping)] or None


def children(node: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return what `nests.children` does, with the attributes of a subclass of dict or list."""
    items = nests.children(node)
    if items is not None and isinstance(node, dict | list) and getattr(node, "__dict__", None):
        return [*items, *(attributes(node) or ())]
    return items


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def is_own(kind: type) -> bool:
    """Return whether a class is the script's own, and not an installed library's."""
    filename = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return callsite.is_own_file(filename) if filename else kind.__module__ == "__main__"


def slot_names(kind: type) -> list[str]:
    if kind is types.CellType:
        return ["cell_contents"]
    if kind is types.FunctionType:
        return ["__defaults__", "__kwdefaults__"]
    if not hasattr(kind, "__slots__"):
        return []
    slotted = (base for base in kind.__mro__ if "__slots__" in vars(base))
    return [name for base in slotted for name, slot in vars(base).items() if type(slot) is types.MemberDescriptorType]


def read_attributes(node: Any, names: Iterable[str]) -> list[tuple[Any, Any]]:
    found = []
    for name in names:
        with contextlib.suppress(AttributeError, ValueError):  # an empty slot or cell
            found.append((Attribute(name), object.__getattribute__(node, name)))
    return found
