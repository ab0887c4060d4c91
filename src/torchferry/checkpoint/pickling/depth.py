"""The limit on nesting. Deeper nests overflow the stack in recursive code such as printing, deepcopy and freeing."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torchferry._files.explaining import left_to_torch
from torchferry.errors import DamagedCheckpointError
from torchferry.tensors import nests

MAX_DEPTH = 100
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep"
_DEEPEST_PICKLED = 10_000  # pickle itself stops before this, so no program wrote a deeper file
_SEQUENCES = frozenset({list, tuple})


def check_depth(root: Any) -> None:
    """Raise if `root` is nested more than `MAX_DEPTH` levels deep."""
    # A level at a time, with little work for each value, since a log can hold millions of numbers.
    level, seen = [root], {}
    for depth in range(_DEEPEST_PICKLED):
        below: list[Any] = []
        for node in level:
            if id(node) not in seen:
                seen[id(node)] = node
                if (kind := type(node)) is dict:
                    below += node.values()
                elif kind in _SEQUENCES:
                    below += node
                else:
                    below += [value for _, value in nests.children(node) or ()]
        if not below:
            if depth > MAX_DEPTH:
                raise left_to_torch(TOO_DEEP)
            return
        level = [node for node in below if type(node) not in nests.ATOMS]
    raise DamagedCheckpointError(TOO_DEEP)


class Chains:
    """Limits how deeply deques or object arrays hold one another while a file is read.

    They are freed by unbounded recursion, so a check after reading would come too late.
    """

    def __init__(self) -> None:
        self._depths: dict[int, tuple[Any, int]] = {}
        self._held: dict[int, Any] = {}

    def link(self, outer: Any, inner: Iterable[Any]) -> None:
        for item in inner:
            depth = 1 + self._depth_of(item)
            # pickle fills an object before it puts it in another, unless they form a cycle.
            if depth > MAX_DEPTH or id(outer) in self._held:
                raise left_to_torch(TOO_DEEP)
            self._held[id(item)] = item
            self._depths[id(outer)] = outer, max(depth, self._depth_of(outer))

    def _depth_of(self, node: Any) -> int:
        return self._depths.get(id(node), (None, 0))[1]
