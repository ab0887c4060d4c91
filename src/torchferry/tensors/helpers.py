"""Which ordinary objects a move reaches into: those in the nest, and those that are part of its modules."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from torchferry.tensors import nests, objects, own_moves
from torchferry.tensors.conversion import contents

# torch's other objects, such as a graph or FSDP's state, hold tensors whose place torch decides.
_TORCHS_DATA = ("torch.distributions", "torch.utils.data.dataset")


def is_helper(node: Any) -> bool:
    """Return whether a leaf is an object whose attributes can move."""
    torchs = (base.__module__ for base in type(node).__mro__ if objects.package_of(base) == "torch")
    return all(home.startswith(_TORCHS_DATA) for home in torchs) and objects.attributes(node) is not None


def find(root: Any) -> dict[int, Any]:
    """Return the objects to move, by id.

    One in a module stays if it leads to an optimizer, a data set or a module elsewhere, as a trainer does.
    """
    found, ends = _walk(root)
    modules: dict[int, Any] = {}

    def enter(node: Any) -> Iterable[tuple[Any, Any]] | None:
        if isinstance(node, torch.nn.Module):
            modules[id(node)] = node
        return contents(node)

    roots = [end for end in ends if isinstance(end, torch.nn.Module)]
    for leaf in {id(leaf): leaf for _, leaf in nests.leaves(roots, enter) if is_helper(leaf)}.values():
        parts, ends = _walk(leaf)
        others = (*parts.values(), *(end for end in ends if id(end) not in modules))
        if not any(isinstance(each, torch.nn.Module | torch.optim.Optimizer | Dataset | DataLoader) for each in others):
            found.update(parts)
    return found


def _walk(root: Any) -> tuple[dict[int, Any], list[Any]]:
    """Return the objects that can be reached without entering a module, by id, and the leaves where that ends."""
    found = {}

    def enter(node: Any) -> Iterable[tuple[Any, Any]] | None:
        if own_moves.moves_itself(node):
            return None
        if (items := nests.children(node)) is None and is_helper(node):
            found[id(node)] = node
            return objects.attributes(node)
        return items

    ends = [leaf for _, leaf in nests.leaves(root, enter)]
    return found, ends
