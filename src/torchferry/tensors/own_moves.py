"""Objects that have a way of their own to move: a `to` method, or a module's `_apply`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence

from torchferry.tensors.conversion import named_tensors


class _Running(threading.local):
    ids: frozenset[int] = frozenset()


# Objects whose own method is running. It may call `torchferry.to(self, device)`, which must not call it again.
_RUNNING = _Running()


@contextlib.contextmanager
def running(obj: Any) -> Iterator[None]:
    before, _RUNNING.ids = _RUNNING.ids, _RUNNING.ids | {id(obj)}
    try:
        yield
    finally:
        _RUNNING.ids = before


def overrides(obj: Any, method: str) -> bool:
    """Return whether a module or tensor overrides torch's method, and is not running its own now."""
    return _overrides(type(obj), method) and id(obj) not in _RUNNING.ids  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _overrides(kind: type, method: str) -> bool:
    owner = next(base for base in kind.__mro__ if method in vars(base))
    if owner.__module__.startswith(("torch.nn.", "torch._C", "torch.jit.")) or owner is torch.Tensor:
        return False
    return method != "to" or _form_of(getattr(kind, method)).is_callable


def moves_itself(obj: Any) -> bool:
    """Return whether `obj` is no module or tensor, and has a `to` that is about devices, not units or time zones."""
    method = getattr(type(obj), "to", None)
    if not callable(method) or isinstance(obj, torch.Tensor | torch.nn.Module | torch.optim.Optimizer | PackedSequence):
        return False
    if id(obj) in _RUNNING.ids:
        return False
    form = _form_of(method)
    return form.is_callable and (form.is_about_devices or any(named_tensors([obj, getattr(obj, "__dict__", None)])))


class _Form(NamedTuple):
    """What the signature of a `to` method says."""

    is_callable: bool  # with a device alone
    is_about_devices: bool
    by_keyword: bool


@functools.lru_cache(maxsize=1024)
def _form_of(method: Any) -> _Form:
    try:
        parameters = list(inspect.signature(method).parameters.values())[1:]
    except ValueError:  # a compiled method
        return _Form(True, True, False)
    if not parameters:
        return _Form(False, False, False)
    device = next((p for p in parameters if p.name == "device"), parameters[0])
    variadic = (device.VAR_POSITIONAL, device.VAR_KEYWORD)
    return _Form(
        is_callable=all(p is device or p.default is not p.empty or p.kind in variadic for p in parameters),
        is_about_devices=device.name.startswith("dev") or device.kind is device.VAR_POSITIONAL,
        by_keyword=device is not parameters[0] or device.kind in (device.KEYWORD_ONLY, device.VAR_KEYWORD),
    )


def call_to(obj: Any, device: torch.device) -> Any:
    form = _form_of(type(obj).to)
    with running(obj):
        moved = obj.to(device=device) if form.by_keyword else obj.to(device)
    return obj if moved is None else moved


def outermost(modules: Iterable[torch.nn.Module], method: str) -> list[torch.nn.Module]:
    """Return the modules that override a method and lie in no other that does."""
    overriding = [module for module in modules if overrides(module, method)]
    inner = {id(child) for module in overriding for child in module.modules() if child is not module}
    return [module for module in overriding if id(module) not in inner]


def passed_by_apply(module: torch.nn.Module) -> dict[int, torch.Tensor]:
    """Return the tensors that a module's own `_apply` would move, by id. Nothing is changed."""
    seen: dict[int, torch.Tensor] = {}
    with running(module):
        module._apply(lambda tensor: seen.setdefault(id(tensor), tensor))
    return seen


def left_behind(module: torch.nn.Module, passed: dict[int, torch.Tensor]) -> set[int]:
    """Return the ids of the tensors that a module's own `_apply` does not move, such as an offloaded table's."""
    left = set()
    for child in module.modules():
        registered = {id(tensor) for tensor in (*child.parameters(), *child.buffers())}
        left |= registered - passed.keys()
        if registered and registered.isdisjoint(passed):
            left |= {id(tensor) for _, tensor in named_tensors(child)} - passed.keys()
    return left


@contextlib.contextmanager
def before_each_apply(model: torch.nn.Module, prepare: Callable[[torch.nn.Module], None]) -> Iterator[None]:
    """Call `prepare` with each module of a model, just before its first `_apply`."""

    def apply(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        del vars(module)["_apply"]
        prepare(module)
        return module._apply(*args, **kwargs)

    hooked = [module for module in model.modules() if "_apply" not in vars(module)]
    for module in hooked:
        vars(module)["_apply"] = functools.partial(apply, module)
    try:
        yield
    finally:
        for module in hooked:
            vars(module).pop("_apply", None)
