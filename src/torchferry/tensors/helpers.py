"""Which ordinary objects a move reaches into: those in the nest, and those that are part of its modules."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from torchferry.tensors import nests, objects, own_moves
from torchferry.tensors.conversion import contents

# torch's other objects, such as a graph or FSDP's state, hold tensors whose place torch decides.
_TORCHS_DATA = ("torch.distributions", "torch.utils.data.dataset")


def is_helper(node: Any) -> bool:
    """Return whether a leaf is an object whose attributes can move. A record of plain values is none."""
    items = objects.attributes(node) if _may_be_data(type(node)) else None  # type: ignore[arg-type]
    return items is not None and any(type(value) not in nests.ATOMS for _, value in items)


@functools.lru_cache(maxsize=1024)
def _may_be_data(kind: type) -> bool:
    return all(base.__module__.startswith(_TORCHS_DATA) for base in kind.__mro__ if objects.package_of(base) == "torch")


def find(root: Any) -> dict[int, Any]:
    """Return the objects to move, by id.

    One in a module stays if it is a library's, which may want its tensors on the host, as diffusers' schedulers do. It
    also stays if it leads to an optimizer, a data set or a module elsewhere, as a trainer does.
    """
    found, ends = _walk(root)
    modules: dict[int, Any] = {}

    def enter(node: Any) -> Iterable[tuple[Any, Any]] | None:
        if isinstance(node, torch.nn.Module):
            modules[id(node)] = node
        return contents(node)

    roots = [end for end in ends if isinstance(end, torch.nn.Module)]
    for leaf in {id(leaf): leaf for _, leaf in nests.leaves(roots, enter) if _is_own_helper(leaf)}.values():
        parts, ends = _walk(leaf, _is_own_helper)
        others = (*parts.values(), *(end for end in ends if id(end) not in modules))
        if not any(isinstance(each, torch.nn.Module | torch.optim.Optimizer | Dataset | DataLoader) for each in others):
            found.update(parts)
    return found


def _is_own_helper(node: Any) -> bool:
    return objects.is_own(type(node)) and is_helper(node)


def _walk(root: Any, is_wanted: Callable[[Any], bool] = is_helper) -> tuple[dict[int, Any], list[Any]]:
    """Return the objects that can be reached without entering a module, by id, and the leaves where that ends."""
    found = {}

    def enter(node: Any) -> Iterable[tuple[Any, Any]] | None:
        if own_moves.moves_itself(node):
            return None
        if (items := objects.children(node)) is None and is_wanted(node):
            found[id(node)] = node
            return objects.attributes(node)
        return items

    ends = [leaf for _, leaf in nests.leaves(root, enter)]
    return found, ends
