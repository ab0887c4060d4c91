"""Every way to put a tensor, a module or a generator on a device."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torchferry import _release, _torch
from torchferry._patch import c_types, factories, moves
from torchferry._patch.interceptor import Function, Stage, wrap_method
from torchferry._patch.ledger import Patches
from torchferry._substitutes.optimizer_flags import drop_optimizer_flags
from torchferry.cuda import sides
from torchferry.cuda.sides import generators
from torchferry.cuda.target import Target
from torchferry.findings import callsite
from torchferry.findings.rules import Rule

OPTIMIZER_OPTION = Rule(
    "cuda-optimizer-option",
    "substitute",
    "An optimizer is asked for `capturable`, or for a `fused` kernel that the CPU lacks, and runs without it.",
    "Pass the option only `if torch.cuda.is_available()`.",
    "the plain implementation ran",
)


def install(patches: Patches, target: Target) -> None:
    _patch_default_device(patches, target)
    _patch_tensors(patches, target)
    _patch_modules(patches, target)
    _patch_constructors(patches, target)
    if target.device.type == "cpu":  # on MPS a fix does this
        drop_optimizer_flags(
            patches, target.device, lambda name, flag: target.log.record(OPTIMIZER_OPTION, f"{name}({flag}=True)")
        )
        # No graph is captured here, and each step would ask our `torch.accelerator` whether one is.
        patches.wrap(torch.optim.Optimizer, "_accelerator_graph_capture_health_check", lambda _: lambda optimizer: None)


def _patch_tensors(patches: Patches, target: Target) -> None:
    redirect = target.redirect

    def redirect_creation(call: factories.Creation) -> None:
        if "device" in call.kwargs:
            call.kwargs["device"] = redirect(call.kwargs["device"], call.operator)

    def redirect_move(move: moves.Move) -> bool:
        request = move.device
        if request is None or (real := redirect(request, move.operator)) is request:
            return False
        move.device, move.operator = real, "Tensor.to"  # which is what is left of it
        return True

    factories.add_handler(patches, redirect_creation, Stage.REDIRECT)
    moves.add_handler(patches, redirect_move, Stage.REDIRECT, ["cuda", "type"])
    wrap_method(patches, torch.Tensor, "record_stream", lambda _: lambda tensor, stream: None)


def _patch_modules(patches: Patches, target: Target) -> None:
    def make_to(operator: str, original: Function) -> Function:
        def to(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            if args:
                args = (target.redirect(args[0], operator), *args[1:])
            elif "device" in kwargs:
                kwargs["device"] = target.redirect(kwargs["device"], operator)
            return original(module, *args, **kwargs)

        return to

    def cuda(module: torch.nn.Module, device: Any = None) -> Any:
        real = target.redirect(moves.cuda_request(device), "Module.cuda")
        return module._apply(lambda tensor: tensor.to(real))

    def make_parse(original: Function) -> Function:
        """Redirect the parser that `Module.to` and libraries' own kinds of parameter read their arguments with."""

        def parse_to(*args: Any, **kwargs: Any) -> Any:
            request = args[0] if args else kwargs.get("device")
            real = request.device if isinstance(request, torch.Tensor) else target.redirect(request, "Tensor.to")
            if real is not request and not isinstance(request, torch.Tensor):
                args, kwargs = ((real, *args[1:]), kwargs) if args else (args, {**kwargs, "device": real})
            device, *rest = original(*args, **kwargs)
            return (target.pretend and sides.named_by(real)) or device, *rest

        return parse_to

    wrap_method(patches, _torch.C._nn, "_parse_to", make_parse, Stage.REDIRECT)
    for name in ("to", "to_empty"):
        wrap_method(patches, torch.nn.Module, name, functools.partial(make_to, f"Module.{name}"), Stage.REDIRECT)
    wrap_method(patches, torch.nn.Module, "cuda", lambda _: cuda, Stage.REDIRECT)


def _patch_default_device(patches: Patches, target: Target) -> None:
    if not _release.HAS_DEFAULT_DEVICE:
        return
    from torch.utils import _device

    def make(original: Function) -> Function:
        return lambda context, device: original(context, target.redirect(device, "default device"))

    wrap_method(patches, _device.DeviceContext, "__init__", make)


def _patch_constructors(patches: Patches, target: Target) -> None:
    def build_generator(construct: Function, *args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = target.redirect(kwargs["device"], "torch.Generator")
        elif args:
            args = (target.redirect(args[0], "torch.Generator"), *args[1:])
        named = sides.named_by(args[0] if args else kwargs.get("device"))
        return generators.new_generator(named) if named and sides.is_gpu(named) else construct(*args, **kwargs)

    def build_device(construct: Function, *args: Any, **kwargs: Any) -> Any:
        if (
            len(args) == 1
            and not kwargs
            and type(args[0]) is int
            and (index_means_another or target.caller_sees_cuda())
        ):
            return construct("cuda", *args)
        first = args[0] if args else kwargs.get("type")
        if (named := sides.named_by(first)) and sides.is_gpu(named):  # as in `torch.device(x.device.type, index)`
            index = args[1] if len(args) > 1 else kwargs.get("index")
            return named if index is None or target.kind != "mps" else target.gpu(index)
        if first is sides.HOST:
            return first
        return construct(*args, **kwargs)

    def make_storage_new(original: Function) -> Any:
        @callsite.entry_point
        def new(cls: type, *args: Any, **kwargs: Any) -> Any:
            if "device" in kwargs:
                kwargs["device"] = target.redirect(kwargs["device"], "torch.UntypedStorage")
            storage, side = original(cls, *args, **kwargs), sides.destination(kwargs.get("device"))
            return storage if side is None else sides.mark_storage(side, storage)

        return staticmethod(new)

    if hasattr(torch, "UntypedStorage"):
        patches.wrap(torch.UntypedStorage, "__new__", make_storage_new)
    c_types.wrap_constructor(patches, torch.Generator, build_generator)
    try:
        index_means_another = torch.device(0).type not in ("cuda", target.kind)
    except RuntimeError:  # a build with no accelerator
        index_means_another = True
    if index_means_another or target.pretend:
        c_types.wrap_constructor(patches, torch.device, build_device)
