"""Every way to put a tensor, a module or a generator on a device."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch

from torchferry import _torch, devices
from torchferry._patch import interceptor
from torchferry._patch.interceptor import Function, wrap_function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.cuda import constructors
from torchferry.cuda.target import Target


def install(patches: Patches, target: Target) -> None:
    pinning = _Pinning(target)
    _patch_default_device(patches, target)
    for owner, name in interceptor.factories():
        wrap_function(patches, owner, name, functools.partial(_factory, target, pinning, f"{owner.__name__}.{name}"))
    for name in interceptor.FACTORY_METHODS:
        wrap_method(patches, torch.Tensor, name, functools.partial(_factory, target, pinning, f"Tensor.{name}"))
    _patch_moves(patches, target)
    _patch_queries(patches, target)
    _patch_constructors(patches, target)
    if pinning.is_pretended:
        pinning.install(patches)
    if target.device.type == "cpu":  # on MPS a fix does this
        interceptor.drop_optimizer_flags(
            patches,
            target.device,
            lambda name, flag: target.note(f"{name}({flag}=True)", "the plain implementation ran"),
        )


def _factory(target: Target, pinning: _Pinning, operator: str, original: Function) -> Function:
    redirect = target.redirect

    def factory(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = redirect(kwargs["device"], operator)
        if "pin_memory" in kwargs and pinning.is_pretended and kwargs["pin_memory"]:
            return pinning.mark(original(*args, **{**kwargs, "pin_memory": False}), operator)
        return original(*args, **kwargs)

    return factory


def _patch_moves(patches: Patches, target: Target) -> None:
    redirect = target.redirect

    def make_to(operator: str, original: Function) -> Function:
        def to(self: Any, *args: Any, **kwargs: Any) -> Any:
            if len(args) == 1 and not kwargs:
                return original(self, redirect(args[0], operator))
            if args:
                args = (redirect(args[0], operator), *args[1:])
            elif "device" in kwargs:
                kwargs["device"] = redirect(kwargs["device"], operator)
            return original(self, *args, **kwargs)

        return to

    def tensor_cuda(self: torch.Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
        return torch.Tensor.to(self, redirect("cuda", "Tensor.cuda"), non_blocking=non_blocking, **kwargs)

    def module_cuda(self: torch.nn.Module, device: Any = None) -> Any:
        real = redirect("cuda", "Module.cuda")
        return self._apply(lambda tensor: tensor.to(real))

    wrap_method(patches, torch.Tensor, "to", functools.partial(make_to, "Tensor.to"))
    wrap_method(patches, torch.Tensor, "cuda", lambda _: tensor_cuda)
    wrap_method(patches, torch.nn.Module, "to", functools.partial(make_to, "Module.to"))
    wrap_method(patches, torch.nn.Module, "to_empty", functools.partial(make_to, "Module.to_empty"))
    wrap_method(patches, torch.nn.Module, "cuda", lambda _: module_cuda)
    wrap_method(patches, torch.Tensor, "record_stream", lambda _: lambda tensor, stream: None)


def _patch_queries(patches: Patches, target: Target) -> None:
    """`is_cuda` and `get_device()` tell the script's own code that a tensor on the target is on CUDA."""
    real_is_cuda = torch.Tensor.is_cuda.__get__  # type: ignore[attr-defined]

    def is_cuda(tensor: torch.Tensor) -> bool:
        return (target.is_own() and target.looks_like_cuda(tensor.device)) or real_is_cuda(tensor)

    def make_get_device(original: Function) -> Function:
        def get_device(tensor: torch.Tensor) -> int:
            return (
                target.current_index if target.is_own() and target.looks_like_cuda(tensor.device) else original(tensor)
            )

        return get_device

    if target.pretend:
        patches.set(torch.Tensor, "is_cuda", property(is_cuda))
        wrap_method(patches, torch.Tensor, "get_device", make_get_device)


def _patch_default_device(patches: Patches, target: Target) -> None:
    if _torch.VERSION < (2, 0):
        return
    from torch.utils import _device

    def make(original: Function) -> Function:
        return lambda context, device: original(context, target.redirect(device, "default device"))

    wrap_method(patches, _device.DeviceContext, "__init__", make)


def _patch_constructors(patches: Patches, target: Target) -> None:
    def redirecting(operator: str) -> Function:
        def rewrite(*args: Any, **kwargs: Any) -> constructors.Arguments:
            if "device" in kwargs:
                kwargs["device"] = target.redirect(kwargs["device"], operator)
            elif args and operator == "torch.Generator":
                args = (target.redirect(args[0], operator), *args[1:])
            return args, kwargs

        return rewrite

    def device_arguments(*args: Any, **kwargs: Any) -> constructors.Arguments:
        return (("cuda", *args) if len(args) == 1 and type(args[0]) is int else args), kwargs

    def make_storage_new(original: Function) -> Any:
        def new(cls: type, *args: Any, **kwargs: Any) -> Any:
            return original(cls, *args, **redirecting("torch.UntypedStorage")(**kwargs)[1])

        return staticmethod(new)

    if hasattr(torch, "UntypedStorage"):
        patches.wrap(torch.UntypedStorage, "__new__", make_storage_new)
    constructors.rewrite_arguments(patches, torch.Generator, redirecting("torch.Generator"))
    try:
        index_means = torch.device(0).type
    except RuntimeError:  # a build with no accelerator
        index_means = ""
    if index_means not in ("cuda", target.device.type):
        constructors.rewrite_arguments(patches, torch.device, device_arguments)


class _Pinning:
    """Pinned memory only speeds up copies to a GPU, so ordinary memory stands in for it."""

    def __init__(self, target: Target) -> None:
        self.is_pretended = target.pretend and not devices.capabilities(target.device).pinned_memory
        self._target = target
        self._pinned: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def mark(self, tensor: torch.Tensor, operator: str) -> torch.Tensor:
        self._target.note(operator, "ordinary memory stands in for pinned memory")
        self._pinned[id(tensor)] = tensor
        return tensor

    def install(self, patches: Patches) -> None:
        def pin_memory(tensor: torch.Tensor, device: Any = None) -> torch.Tensor:
            return tensor if id(tensor) in self._pinned else self.mark(tensor.clone(), "Tensor.pin_memory")

        def make_is_pinned(original: Function) -> Function:
            def is_pinned(tensor: torch.Tensor, device: Any = None) -> bool:
                base = tensor if tensor._base is None else tensor._base
                return (self._target.is_own() and id(base) in self._pinned) or original(tensor)

            return is_pinned

        def make_loader_init(original: Function) -> Function:
            def init(loader: Any, *args: Any, **kwargs: Any) -> None:
                original(loader, *args, **kwargs)
                if loader.pin_memory:
                    self._target.note("DataLoader(pin_memory=True)", "ordinary memory stands in for pinned memory")
                    loader.pin_memory, loader.pin_memory_device = False, ""

            return init

        wrap_method(patches, torch.Tensor, "pin_memory", lambda _: pin_memory)
        wrap_method(patches, torch.Tensor, "is_pinned", make_is_pinned)
        wrap_method(patches, torch.utils.data.DataLoader, "__init__", make_loader_init)
