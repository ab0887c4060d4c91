"""Hooks for fixes that must see every call that Python makes. The function modes of `run` and `check` call them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

Arguments = Sequence[Any]

# Makes a call, given its function's name, all of its arguments' values, and the call itself.
around: Callable[[str, Arguments, Callable[[], Any]], Any] | None = None
# Returns the positional arguments for a call that may mix devices, given its function's name and those arguments.
operands: Callable[[str, Arguments], Arguments] | None = None


def plainly(func: Any, args: Arguments, kwargs: dict[str, Any] | None) -> Any:
    return func(*args, **kwargs) if kwargs else func(*args)


def make(func: Any, args: Arguments, kwargs: dict[str, Any] | None, run: Callable[..., Any] = plainly) -> Any:
    """Call `run(func, args, kwargs)`, by way of `around` if that is set."""
    if around is None:
        return run(func, args, kwargs)
    values = (*args, *kwargs.values()) if kwargs else args
    return around(getattr(func, "__name__", ""), values, functools.partial(run, func, args, kwargs))
