"""Calls that give wrong results, or abort the process, on MPS in some releases."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torchferry import _torch
from torchferry._patch.interceptor import Function, wrap_function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.findings.records import Change, Log
from torchferry.fixes import on_cpu
from torchferry.fixes.on_cpu import is_on_mps, names_mps


def _moves_to_mps(tensor: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    destination = args[0] if args else kwargs.get("device", kwargs.get("other"))
    return (names_mps(destination) or is_on_mps(destination)) and tensor.device.type == "cpu"


def install_blocking_copies(patches: Patches, log: Log) -> None:
    def note(operator: str) -> None:
        problem = "Wrong values, silently, if the CPU tensor is freed or changed before the copy has run."
        advice = "Pass `non_blocking=True` only on CUDA."
        log.note(Change("hazard", f"{operator}(non_blocking=True)", "made the copy blocking", problem, advice))

    def make_to(original: Function) -> Function:
        def to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if len(args) > 1 or "non_blocking" in kwargs:
                flag = next((position for position, arg in enumerate(args) if isinstance(arg, bool)), None)
                if kwargs.get("non_blocking", flag is not None and args[flag]) and _moves_to_mps(tensor, args, kwargs):
                    note("Tensor.to")
                    kwargs.pop("non_blocking", None)
                    args = tuple(False if position == flag else arg for position, arg in enumerate(args))
            return original(tensor, *args, **kwargs)

        return to

    def make_copy(original: Function) -> Function:
        def copy_(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if args[1] if len(args) > 1 else kwargs.get("non_blocking"):
                source = args[0] if args else kwargs.get("other", kwargs.get("src"))
                if is_on_mps(tensor) and not is_on_mps(source):
                    note("Tensor.copy_")
                    return original(tensor, source)
            return original(tensor, *args, **kwargs)

        return copy_

    wrap_method(patches, torch.Tensor, "to", make_to)
    wrap_method(patches, torch.Tensor, "copy_", make_copy)


def install_strided_updates(patches: Patches, log: Log) -> None:
    def make(name: str, original: Function) -> Function:
        problem = "The update is silently lost on a tensor that is not contiguous, so Adam stops learning."
        advice = "Make the parameter contiguous, or upgrade to torch 2.4."
        change = Change("hazard", f"Tensor.{name}", "updated a contiguous copy, and copied it back", problem, advice)

        def update(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if tensor.is_contiguous() or not is_on_mps(tensor):
                return original(tensor, *args, **kwargs)
            log.note(change)
            others = (arg.contiguous() if isinstance(arg, torch.Tensor) else arg for arg in args)
            return tensor.copy_(original(tensor.contiguous(), *others, **kwargs))

        return update

    for name in ("addcmul_", "addcdiv_"):
        wrap_method(patches, torch.Tensor, name, functools.partial(make, name))


def install_strided_copies(patches: Patches, log: Log) -> None:
    problem = "Wrong values, silently, when a tensor that is not contiguous is copied to MPS."
    change = Change("hazard", "Tensor.to", "made the tensor contiguous first", problem, "Call `.contiguous()` first.")

    def make(original: Function) -> Function:
        def to(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if _moves_to_mps(tensor, args, kwargs) and tensor.layout is torch.strided and not tensor.is_contiguous():
                log.note(change)
                tensor = tensor.contiguous()
            return original(tensor, *args, **kwargs)

        return to

    wrap_method(patches, torch.Tensor, "to", make)


def install_strided_layer_norm(patches: Patches, log: Log) -> None:
    problem = "RuntimeError: view size is not compatible with input tensor's size and stride"
    change = Change("hazard", "layer_norm", "made the input contiguous first", problem, "Call `.contiguous()` first.")

    def make(original: Function) -> Function:
        def layer_norm(input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if is_on_mps(input) and not input.is_contiguous():
                log.note(change)
                input = input.contiguous()
            return original(input, *args, **kwargs)

        return layer_norm

    wrap_function(patches, torch, "layer_norm", make)


def install_half_layer_norm(patches: Patches, log: Log) -> None:
    _layer_norm_in_float32(patches, log, "The process aborts on 16-bit input.", only_mixed=False)


def install_mixed_layer_norm(patches: Patches, log: Log) -> None:
    problem = "Wrong values, silently, for 16-bit input with float32 weights; the backward pass aborts."
    _layer_norm_in_float32(patches, log, problem, only_mixed=True)


def _layer_norm_in_float32(patches: Patches, log: Log, problem: str, only_mixed: bool) -> None:
    change = Change("hazard", "layer_norm", "computed in float32", problem, "Give the input and the weights one type.")

    def make(original: Function) -> Function:
        def layer_norm(
            input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, *args: Any, **kwargs: Any
        ) -> Any:
            is_at_risk = input.dtype in (torch.float16, torch.bfloat16) and is_on_mps(input)
            if is_at_risk and only_mixed:  # autocast already runs it in float32
                is_at_risk = weight is not None and weight.dtype is torch.float32 and not _is_autocasting()
            if not is_at_risk:
                return original(input, normalized_shape, weight, bias, *args, **kwargs)
            log.note(change)
            weight, bias = (None if tensor is None else tensor.float() for tensor in (weight, bias))
            return original(input.float(), normalized_shape, weight, bias, *args, **kwargs).to(input.dtype)

        return layer_norm

    wrap_function(patches, torch, "layer_norm", make)


def _is_autocasting() -> bool:
    return _torch.VERSION >= (2, 5) and torch.is_autocast_enabled("mps")


def install_integer_cumsum(patches: Patches, log: Log) -> None:
    problem = "Wrong sums, silently, for bool and integer tensors."
    change = Change("fallback", "cumsum", "ran on the CPU", problem, "Sum on the CPU, or upgrade to torch 2.4.")

    def make(original: Function) -> Function:
        def cumsum(input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            dtype = kwargs.get("dtype") or input.dtype
            if dtype.is_floating_point or dtype.is_complex or not is_on_mps(input):
                return original(input, *args, **kwargs)
            log.note(change)
            out = kwargs.pop("out", None)
            result = on_cpu.call_on_cpu(original, input, *args, **kwargs)
            return result if out is None else out.resize_(result.shape).copy_(result)

        return cumsum

    wrap_function(patches, torch, "cumsum", make)
    wrap_method(patches, torch.Tensor, "cumsum", make)
