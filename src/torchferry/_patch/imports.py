"""Run code around the first import of a module, without importing it."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from torchferry import _gc

Callback = Callable[[ModuleType], object]

# Guards the tables and sys.meta_path. Callbacks run outside it, because they import and could deadlock.
_lock = threading.RLock()
_before: dict[str, list[Callback]] = {}
_after: dict[str, list[Callback]] = {}


def before_import(name: str, callback: Callback) -> None:
    """Call back just before the module's code runs. It must not be imported yet."""
    _watch(_before, name, callback)


def after_import(name: str, callback: Callback) -> Callable[[], None]:
    """Call back once the module's code has run, which may be now. Returns a way to cancel."""
    with _lock:
        module = sys.modules.get(name)
        spec: Any = getattr(module, "__spec__", None)
        is_loading = type(spec) in (ModuleSpec, _LoadingSpec) and getattr(spec, "_initializing", False)
        if module is None or is_loading:
            _watch(_after, name, callback)
        if is_loading:
            spec.__class__ = _LoadingSpec
    if module is not None and not is_loading:
        callback(module)

    def cancel() -> None:
        with _lock:
            if callback in _after.get(name, ()):
                _after[name].remove(callback)
            _remove_finder_if_idle()

    return cancel


def _watch(table: dict[str, list[Callback]], name: str, callback: Callback) -> None:
    with _lock:
        table.setdefault(name, []).append(callback)
        if _FINDER not in sys.meta_path:
            sys.meta_path.insert(0, _FINDER)


def _call_back(table: dict[str, list[Callback]], name: str, module: ModuleType) -> None:
    with _lock:
        callbacks = table.pop(name, [])
    for callback in callbacks:
        callback(module)
    _remove_finder_if_idle()


def _remove_finder_if_idle() -> None:
    with _lock:
        if _FINDER in sys.meta_path and not any(_before.values()) and not any(_after.values()):
            # A new list, since another thread's import may be going through the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not _FINDER]


class _LoadingSpec(ModuleSpec):
    """Calls back when a half-loaded module is done, such as a library that is the first to import torch.

    It is too late to wrap its loader, but importlib clears this flag when the module's code has run.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_initializing" and not value:
            self.__class__ = ModuleSpec  # type: ignore[assignment]
            if self.name in sys.modules:  # its import did not fail
                _call_back(_after, self.name, sys.modules[self.name])


class _Loader:
    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec
        self._real: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._real
        with _gc.paused():  # which wins back the time that the callbacks take
            _call_back(_before, self._spec.name, module)
            self._real.exec_module(module)
            _call_back(_after, self._spec.name, module)
            if self._spec.name == "torch":
                _gc.promote_all()


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        with _lock:
            if self not in sys.meta_path or not (_before.get(name) or _after.get(name)):
                return None
            # Only the finders behind this one: another import hook in front may be the caller.
            finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        for finder in finders:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec)  # type: ignore[assignment]
                return spec
        return None


_FINDER = _Finder()
