"""Run code around the first import of a module, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[ModuleType], object]

_before: dict[str, list[Callback]] = {}
_after: dict[str, list[Callback]] = {}


def before_import(name: str, callback: Callback) -> None:
    """Call back just before the module's code runs. It must not be imported yet."""
    _watch(_before, name, callback)


def after_import(name: str, callback: Callback) -> Callable[[], None]:
    """Call back once the module is imported, which may be now. Returns a way to cancel."""
    module = sys.modules.get(name)
    if module is None:
        _watch(_after, name, callback)
    else:
        callback(module)

    def cancel() -> None:
        if callback in _after.get(name, ()):
            _after[name].remove(callback)
        _leave_if_idle()

    return cancel


def _watch(table: dict[str, list[Callback]], name: str, callback: Callback) -> None:
    table.setdefault(name, []).append(callback)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def _leave_if_idle() -> None:
    if _FINDER in sys.meta_path and not any(_before.values()) and not any(_after.values()):
        sys.meta_path.remove(_FINDER)


class _Loader:
    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._real: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._real
        for callback in _before.pop(self._spec.name, ()):
            callback(module)
        self._real.exec_module(module)
        for callback in _after.pop(self._spec.name, ()):
            callback(module)
        _leave_if_idle()


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not _before.get(name) and not _after.get(name):
            return None
        # Only the finders behind this one: another import hook in front may be the caller.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec)  # type: ignore[assignment]
                return spec
        return None


_FINDER = _Finder()
