"""Making one of torch's classes build a stand-in. The class stays, since torch subclasses it and tests for it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torchferry._patch.interceptor import Function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.errors import UnsupportedError
from torchferry.findings import callsite

# Given torch's own behaviour, the stand-in's and the call's arguments, runs one of the two.
Choose = Callable[[Function, Function, tuple[Any, ...], dict[str, Any]], Any]


def patch_construction(patches: Patches, kind: Any, answer: Any, choose: Choose) -> None:
    """Let calls of `kind` give `answer`: a subclass, or a function that returns a context manager or raises."""
    if kind.__new__ is object.__new__:
        _patch_init(patches, kind, answer, choose)
    else:
        _patch_new(patches, kind, answer, choose)


def _patch_new(patches: Patches, kind: Any, answer: Any, choose: Choose) -> None:
    plain_new = kind.__new__

    @functools.cache
    def stand_in_for(cls: type) -> type:
        """Return the class to build. For a script's subclass, the stand-in goes between it and torch's class."""
        names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
        return answer if cls is kind else type(cls.__name__, (cls, answer), names)

    def build(cls: type, *args: Any, **kwargs: Any) -> Any:
        return answer.__new__(stand_in_for(cls), *args, **kwargs) if isinstance(answer, type) else answer()

    @callsite.entry_point
    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        return choose(functools.partial(plain_new, cls), functools.partial(build, cls), args, kwargs)

    patches.set(kind, "__new__", staticmethod(new))


def _patch_init(patches: Patches, kind: Any, answer: Function, choose: Choose) -> None:
    """Make instances delegate to a stand-in. CPython cannot go back to `object.__new__` once a class had another."""

    def make_init(original: Function) -> Function:
        def init(instance: Any, *args: Any, **kwargs: Any) -> None:
            def delegate(*args: Any, **kwargs: Any) -> None:
                try:
                    instance._stand_in = answer(*args, **kwargs)
                except UnsupportedError:
                    if hasattr(kind, "__del__"):  # it would fail on an instance that was never set up
                        instance.__class__ = type(kind.__name__, (), {})
                    raise

            choose(functools.partial(original, instance), delegate, args, kwargs)

        return init

    def make_delegate(name: str, original: Function) -> Function:
        def method(instance: Any, *args: Any) -> Any:
            stand_in = getattr(instance, "_stand_in", None)
            return original(instance, *args) if stand_in is None else getattr(stand_in, name)(*args)

        return method

    wrap_method(patches, kind, "__init__", make_init)
    for name in {"__enter__", "__exit__"}.intersection(vars(kind)):
        wrap_method(patches, kind, name, functools.partial(make_delegate, name))
