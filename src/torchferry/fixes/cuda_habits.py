"""Things that work on CUDA and fail on MPS: type strings, shared and pinned memory, and optimizer flags."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torchferry import _wrapping
from torchferry._patching import Patches
from torchferry._wrapping import Function, wrap_function, wrap_method
from torchferry.findings import Change, Log
from torchferry.fixes.detour import MPS, is_on_mps


def install_type_strings(patches: Patches, log: Log) -> None:
    """`x.type(y.type())` is an old way to match another tensor, and torch cannot read back its own MPS names."""

    def make(original: Function) -> Function:
        def type_(tensor: torch.Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
            if not (isinstance(dtype, str) and dtype.startswith("torch.mps.") and hasattr(torch, dtype[10:])):
                return original(tensor, dtype, *args, **kwargs)
            problem, advice = f"ValueError: invalid type: '{dtype}'", "Use `x.to(y)`, or `x.to(device, dtype)`."
            log.note(Change("unsupported", "Tensor.type", f"read {dtype!r} as a device and a type", problem, advice))
            return tensor.to(MPS, getattr(torch, dtype[10:]).dtype)

        return type_

    wrap_method(patches, torch.Tensor, "type", make)


def install_share_memory(patches: Patches, log: Log) -> None:
    problem = "RuntimeError: _share_filename_: only available on CPU"
    change = Change("unsupported", "Tensor.share_memory_", "did nothing, as on CUDA", problem, "Share only CPU tensors.")

    def make(original: Function) -> Function:
        def share_memory_(tensor: torch.Tensor) -> torch.Tensor:
            if not is_on_mps(tensor):
                return original(tensor)
            log.note(change)
            return tensor

        return share_memory_

    wrap_method(patches, torch.Tensor, "share_memory_", make)


def install_pinned_memory(patches: Patches, log: Log) -> None:
    if not torch.backends.mps.is_available():
        return

    def note(operator: str, problem: str) -> None:
        advice = "Pin only `if torch.cuda.is_available()`."
        log.note(Change("unsupported", operator, "ordinary memory stands in for pinned memory", problem, advice))

    def make_pin(original: Function) -> Function:
        def pin_memory(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            if tensor.device.type != "cpu":
                return original(tensor, *args, **kwargs)
            note(
                "Tensor.pin_memory",
                'RuntimeError: Attempted to set the storage of a tensor on device "cpu" to a storage on different device "mps:0".',
            )
            return tensor.clone()

        return pin_memory

    def make_factory(operator: str, original: Function) -> Function:
        def factory(*args: Any, **kwargs: Any) -> Any:
            if kwargs.get("pin_memory"):
                note(operator, "With pin_memory=True the tensor lands on mps:0, or the call fails.")
                kwargs["pin_memory"] = False
            return original(*args, **kwargs)

        return factory

    wrap_method(patches, torch.Tensor, "pin_memory", make_pin)
    for owner, name in _wrapping.factories():
        wrap_function(patches, owner, name, functools.partial(make_factory, f"{owner.__name__}.{name}"))


def install_optimizer_flags(patches: Patches, log: Log) -> None:
    def report(optimizer: str, flag: str) -> None:
        problem = f"{optimizer} raises an error: `{flag}=True` needs its parameters on a supported device."
        advice = f"Pass `{flag}=torch.cuda.is_available()`."
        log.note(Change("unsupported", f"{optimizer}({flag}=True)", "the plain implementation ran", problem, advice))

    _wrapping.drop_optimizer_flags(patches, MPS, report)
