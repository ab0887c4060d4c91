"""Guards in front of MPS's own kernels. They see every route to an operator: scripted, compiled and backward too."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torchferry import _torch
from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Handlers, Stage
from torchferry._patch.kernels import register_kernels
from torchferry._patch.ledger import Patches

# Is given the kernel behind it, and then the operator's arguments, of which trailing defaults are left out.
Guard = Callable[..., Any]


def until(release: str | None) -> When:
    """Return the condition for a guard: MPS, from torch 2.9, the first that allows one, to before `release`."""
    return When("mps", torch=Releases("2.9", before=release))


def guard_kernels(patches: Patches, guards: dict[str, Guard], key: str = "MPS") -> None:
    """Guard operators such as "mm", "mm.out" or "torchvision::nms"."""
    if not torch.backends.mps.is_available():
        return
    for name, guard in guards.items():
        if (name, key) not in _guarded:
            _guarded[name, key] = _GuardedKernel(name if "::" in name else f"aten::{name}", key)
        _guarded[name, key].guards.add(patches, guard, Stage.REPAIR)


def guard_alike(patches: Patches, names: Iterable[str], guard: Guard) -> None:
    """Guard several operators with one function, which is given the operator's name first."""
    guard_kernels(patches, {name: functools.partial(guard, name) for name in names})


class _GuardedKernel:
    """One registration for all of an operator's guards, so that they can come and go in any order."""

    def __init__(self, operator: str, key: str) -> None:
        self.guards: Handlers[Guard] = Handlers(self._update)
        self._operator, self._key, self._patches = operator, key, Patches()
        self._innermost_first: tuple[Guard, ...] = ()

    def _update(self) -> None:
        was_registered, self._innermost_first = bool(self._innermost_first), self.guards.ordered[::-1]
        if not self._innermost_first:
            self._patches.undo()
        elif not was_registered:  # registering again would invalidate the handle of any kernel in front of this one
            self._register()

    def _register(self) -> None:
        native = _torch.kernel_of(self._operator, self._key)

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            call = functools.partial(native, keys)
            for guard in self._innermost_first:
                call = functools.partial(guard, call)
            return call(*args, **kwargs)

        register_kernels(self._patches, self._key, {self._operator: kernel}, with_keyset=True)


_guarded: dict[tuple[str, str], _GuardedKernel] = {}
