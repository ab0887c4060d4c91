"""The one way to patch: a ledger of originals, rollback on failure, undo in reverse."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from torchferry._patch import imports

_INHERITED = object()


class _Layer:
    """One replacement of one attribute."""

    def __init__(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        self.owner, self.name, self.make = owner, name, make

    def put_on(self) -> None:
        self.original = vars(self.owner).get(self.name, _INHERITED)
        setattr(self.owner, self.name, self.make(getattr(self.owner, self.name, None)))

    def take_off(self) -> None:
        if self.original is _INHERITED:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.original)


# Shared by all ledgers, so that they can be undone in any order.
_layers: dict[tuple[int, str], list[_Layer]] = {}


def _remove(layer: _Layer) -> None:
    stack = _layers[id(layer.owner), layer.name]
    position = stack.index(layer)
    for upper in reversed(stack[position:]):
        upper.take_off()
    del stack[position]
    for upper in stack[position:]:
        upper.put_on()


class Patches:
    """A ledger of changes to other people's modules and classes."""

    def __init__(self) -> None:
        self._undo_steps: list[Callable[[], object]] = []

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._add(_Layer(owner, name, lambda _: value))

    def wrap(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        """Replace an attribute by `make(original)`. One that this release lacks is passed over."""
        if hasattr(owner, name):
            self._add(_Layer(owner, name, make))

    def on_undo(self, step: Callable[[], object]) -> None:
        self._undo_steps.append(step)

    def when_imported(self, module: str, patch: Callable[[ModuleType], object]) -> None:
        """Patch a module that is slow to import, or may be absent, only once someone imports it."""
        self.on_undo(imports.after_import(module, patch))

    def undo(self) -> None:
        while self._undo_steps:
            self._undo_steps.pop()()

    @contextmanager
    def rollback_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.undo()
            raise

    def _add(self, layer: _Layer) -> None:
        layer.put_on()
        _layers.setdefault((id(layer.owner), layer.name), []).append(layer)
        self.on_undo(lambda: _remove(layer))
