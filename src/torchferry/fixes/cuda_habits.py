"""Things that work on CUDA and fail on MPS: type strings, shared and pinned memory, and optimizer flags."""

from __future__ import annotations

import contextlib
import functools
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from torchferry._patch import interceptor
from torchferry._patch.interceptor import Function, wrap_function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.findings.records import Change, Log
from torchferry.fixes.on_cpu import MPS, is_on_mps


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
    """CUDA tensors reach another process by IPC. MPS has none, so it gets a copy, unless sharing was the point."""
    problem = "RuntimeError: _share_filename_: only available on CPU"
    advice = "Keep tensors on the CPU until they are in the process that uses them."
    meant_to_share: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def make_share(original: Function) -> Function:
        def share_memory_(tensor: torch.Tensor) -> torch.Tensor:
            if not is_on_mps(tensor):
                return original(tensor)
            meant_to_share[id(tensor)] = tensor
            with contextlib.suppress(RuntimeError):  # in recent releases it already does nothing
                return original(tensor)
            log.note(Change("unsupported", "Tensor.share_memory_", "did nothing, as on CUDA", problem, advice))
            return tensor

        return share_memory_

    def reduce(original: Function, tensor: torch.Tensor) -> Any:
        if not is_on_mps(tensor):
            return original(tensor)
        if id(tensor) in meant_to_share:
            raise log.refusal("share_memory", "Processes cannot share MPS memory", "Train shared models on the CPU.")
        log.note(Change("fallback", "multiprocessing", "sent a copy by way of the CPU", problem, advice))
        return _arrive, (tensor.detach().cpu(), isinstance(tensor, torch.nn.Parameter), tensor.requires_grad)

    wrap_method(patches, torch.Tensor, "share_memory_", make_share)
    reducers = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    originals = {kind: reducers[kind] for kind in (torch.Tensor, torch.nn.Parameter)}
    reducers.update({kind: functools.partial(reduce, original) for kind, original in originals.items()})
    patches.on_undo(lambda: reducers.update(originals))


def _arrive(host: torch.Tensor, is_parameter: bool, requires_grad: bool) -> torch.Tensor:
    tensor = host.to(MPS)
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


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
                'RuntimeError: Attempted to set the storage of a tensor on device "cpu" to a storage on '
                'different device "mps:0".',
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
    for owner, name in interceptor.factories():
        wrap_function(patches, owner, name, functools.partial(make_factory, f"{owner.__name__}.{name}"))


def install_optimizer_flags(patches: Patches, log: Log) -> None:
    def report(optimizer: str, flag: str) -> None:
        problem = f"{optimizer} raises an error: `{flag}=True` needs its parameters on a supported device."
        advice = f"Pass `{flag}=torch.cuda.is_available()`."
        log.note(Change("unsupported", f"{optimizer}({flag}=True)", "the plain implementation ran", problem, advice))

    def make_clip(name: str, original: Function) -> Function:
        def clip(parameters: Any, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("foreach"):
                parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
                try:
                    return original(parameters, *args, **kwargs)
                except RuntimeError as error:
                    if "foreach API on mps" not in str(error):
                        raise
                report(name, "foreach")
                kwargs["foreach"] = False
            return original(parameters, *args, **kwargs)

        return clip

    interceptor.drop_optimizer_flags(patches, MPS, report)
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        wrap_function(patches, torch.nn.utils, name, functools.partial(make_clip, name))


def install_recurrent_autocast(patches: Patches, log: Log) -> None:
    """torch lets a recurrent layer take 16-bit input under autocast, but does not count MPS's as autocast."""
    problem = "ValueError: RNN input dtype (torch.float16) does not match weight dtype (torch.float32)."
    change = Change(
        "unsupported", "nn.RNNBase", "cast the input to the weights' type", problem, "Call `.float()` on the input."
    )

    def make(original: Function) -> Function:
        def forward(layer: Any, input: Any, hx: Any = None) -> Any:
            weight = layer._flat_weights[0]
            if torch.is_autocast_enabled("mps") and is_on_mps(weight) and input.data.dtype is not weight.dtype:
                log.note(change)
                input = input.to(weight.dtype)
            return original(layer, input, hx)

        return forward

    for kind in (torch.nn.RNN, torch.nn.LSTM, torch.nn.GRU):
        wrap_method(patches, kind, "forward", make)
