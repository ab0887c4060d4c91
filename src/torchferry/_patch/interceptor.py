"""One interceptor for each of torch's entry points, however many patches have something to say about it.

A patch adds a handler, and the handlers run in the order of their stages, whichever was added first. An interceptor
without handlers calls torch's own function, so a name that was imported with `from torch import zeros` follows
whatever is active.
"""

from __future__ import annotations

import enum
import functools
import itertools
import sys
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import Any, Generic, TypeVar

import torch
from torch.overrides import handle_torch_function, has_torch_function

from torchferry import _torch
from torchferry._patch.ledger import Patches
from torchferry.findings import callsite

Function = Callable[..., Any]
# Given the rest of the call, returns the function to run in its place.
Maker = Callable[[Function], Function]

H = TypeVar("H")


class Stage(enum.IntEnum):
    """The order in which handlers run. Each stage sees a call as the earlier ones left it."""

    REDIRECT = enum.auto()  # CUDA becomes the real device
    REPAIR = enum.auto()  # the real device's faults are avoided
    RETYPE = enum.auto()  # types that it lacks are replaced
    OBSERVE = enum.auto()  # the call is final


class Handlers(Generic[H]):
    def __init__(self, on_change: Callable[[], object] = lambda: None) -> None:
        self.ordered: tuple[H, ...] = ()
        self._staged: dict[object, tuple[Stage, H]] = {}
        self._on_change = on_change

    def add(self, patches: Patches, handler: H, stage: Stage) -> None:
        def remove() -> None:
            del self._staged[key]
            self._sort()

        self._staged[key := object()] = stage, handler
        patches.on_undo(remove)
        self._sort()

    def _sort(self) -> None:
        newest_first = reversed(self._staged.values())
        self.ordered = tuple(handler for _, handler in sorted(newest_first, key=lambda staged: staged[0]))
        self._on_change()


def wrap_function(patches: Patches, owner: Any, name: str, make: Maker, stage: Stage = Stage.REPAIR) -> None:
    """Add a handler to a module's function, in eager, scripted and compiled code alike."""
    if interceptor := intercept(patches, owner, name, is_method=False):
        interceptor.makers.add(patches, make, stage)


def wrap_method(patches: Patches, owner: Any, name: str, make: Maker, stage: Stage = Stage.REPAIR) -> None:
    """Add a handler to a method, or to a function that must stay a plain Python function."""
    if interceptor := intercept(patches, owner, name, is_method=True):
        interceptor.makers.add(patches, make, stage)


def intercept(
    patches: Patches, owner: Any, name: str, is_method: bool, parse: Maker | None = None
) -> _Interceptor | None:
    """Keep an entry point's interceptor in place until `patches` is undone. A name that torch lacks is passed over.

    `parse` builds the interceptor of a family whose handlers work on parsed arguments, as in `moves` and `factories`.
    """
    original = getattr(owner, name, None)
    if owner is None or original is None:
        return None
    interceptor = _interceptors.get((id(owner), name))
    if interceptor is None or not (interceptor.users or interceptor.original is original):
        interceptor = _interceptors[id(owner), name] = _Interceptor(owner, name, original, is_method, parse)
    assert interceptor.is_parsed == (parse is not None), f"{name} takes its handlers through its family"
    interceptor.hold(patches)
    return interceptor


class _Interceptor:
    def __init__(self, owner: Any, name: str, original: Function, is_method: bool, parse: Maker | None) -> None:
        self.original, self.is_parsed, self.users = original, parse is not None, 0
        self.makers: Handlers[Maker] = Handlers(self._compose)
        self._owner, self._name, self._patches = owner, name, Patches()
        self._run = self._innermost = original if is_method else _overridable(original, owner, name)

        def run_handlers(*args: Any, **kwargs: Any) -> Any:
            return self._run(*args, **kwargs)

        entry = callsite.entry_point(parse(self._innermost) if parse else run_handlers)
        if is_method and owner is not torch.Tensor:
            self._entry: Function = functools.wraps(original)(entry)
            if isinstance(owner, ModuleType):  # pickle finds a function by these two
                self._entry.__module__, self._entry.__qualname__ = owner.__name__, name
        else:
            self._entry = _stand_in(entry, original, self._innermost, owner, name)

    def hold(self, patches: Patches) -> None:
        self.users += 1
        patches.on_undo(self._release)
        if self.users == 1:
            self._patches.set(self._owner, self._name, self._entry)
            if isinstance(self._entry, StandIn) and not isinstance(self._entry, MethodStandIn):
                _introduce_to_compilers(self._patches, self._entry)

    def _release(self) -> None:
        self.users -= 1
        if not self.users:
            self._patches.undo()

    def _compose(self) -> None:
        self._run = functools.reduce(lambda inner, make: make(inner), reversed(self.makers.ordered), self._innermost)


# They outlive an undo, so that a name that was imported earlier still leads to the one that is in place.
_interceptors: dict[tuple[int, str], _Interceptor] = {}


class StandIn:
    """A function's replacement that equals the original, so torch's tables find either under the other.

    Like a builtin, and unlike a Python function, it does not bind when it is stored on a class.
    """

    __wrapped__: Function
    __call__: Function
    __name__: str
    unhandled: Function  # the same call without the handlers

    def __eq__(self, other: object) -> bool:
        return other is self or self.__wrapped__ == other

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __reduce__(self) -> Any:
        return self.__name__

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("__wrapped__"), name)


class MethodStandIn(StandIn):
    """A stand-in for a method of `torch.Tensor`, which binds to its tensor."""

    def __get__(self, tensor: Any, kind: Any = None) -> Any:
        return self if tensor is None else MethodType(self.__call__, tensor)

    def __reduce__(self) -> Any:
        return getattr, (torch.Tensor, self.__name__)


def _stand_in(entry: Function, original: Function, unhandled: Function, owner: Any, name: str) -> Function:
    entry.__name__ = name  # by which a bound method is pickled
    base, module = (MethodStandIn, "torch") if owner is torch.Tensor else (StandIn, owner.__name__)
    stand_in = type(name, (base,), {"__call__": staticmethod(entry)})()
    vars(stand_in).update(
        __wrapped__=original, __name__=name, __module__=module, __doc__=original.__doc__, unhandled=unhandled
    )
    return stand_in


def _overridable(original: Function, owner: Any, name: str) -> Function:
    """Hand `__torch_function__` the public name's current value, so that `func is torch.zeros` holds."""
    if owner is not torch or not hasattr(torch._C._VariableFunctions, name):
        return original

    def call(*args: Any, **kwargs: Any) -> Any:
        if has_torch_function(args) and _has_an_override(args):
            return handle_torch_function(getattr(torch, name), args, *args, **kwargs)
        return original(*args, **kwargs)

    return call


def has_a_proxy(*values: Any) -> bool:
    """Return whether a call is being traced by torch.fx, whose proxies stand for values that no handler can read."""
    kind = getattr(sys.modules.get("torch.fx.proxy"), "Proxy", ())
    return any(map(isinstance, values, itertools.repeat(kind)))


def _has_an_override(args: tuple[Any, ...]) -> bool:
    """Return whether an argument is of a class with its own `__torch_function__`."""
    return any(type(arg) not in _torch.PLAIN_TENSORS and hasattr(arg, "__torch_function__") for arg in args)


def _introduce_to_compilers(patches: Patches, stand_in: StandIn) -> None:
    builtins = _torch.TORCH.jit._builtins
    if operator := builtins._find_builtin(stand_in.__wrapped__):
        builtins._register_builtin(stand_in, operator)
        patches.on_undo(lambda: builtins._get_builtin_table().pop(id(stand_in), None))
    patches.when_imported("torch._dynamo", lambda dynamo: dynamo.allow_in_graph(stand_in))
