"""What a tensor on the real device says of its place: `is_cuda`, `get_device()`, `device` and `type()`."""

from __future__ import annotations

from importlib import import_module
from sys import _getframe
from types import CodeType
from typing import Any

import torch

from torchferry import _torch
from torchferry._patch import moves
from torchferry._patch.interceptor import Function, Stage, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.cuda import compared_devices, device_tests, sides
from torchferry.cuda.target import Target
from torchferry.findings import callsite

_real_is_cuda = _torch.C._TensorBase.is_cuda.__get__
_plain_device = _torch.C._TensorBase.device.__get__


def install(patches: Patches, target: Target) -> None:
    if not target.pretend:
        return
    real_device = sides.device_of if target.device is sides.GPU else _plain_device
    optimizer_steps = _optimizer_steps()

    def shows_cuda(tensor: torch.Tensor) -> bool:
        return target.caller_sees_cuda() and target.holds(tensor)

    @callsite.entry_point
    def is_cuda(tensor: torch.Tensor) -> bool:
        if not target.caller_sees_cuda():
            return _real_is_cuda(tensor)
        is_unknown = target.device is sides.GPU and sides.of(tensor) is sides.UNKNOWN
        read = device_tests.running_read(_getframe(1)) if is_unknown else None
        return compared_devices.is_taken_for_the_gpus(target, read, tensor) or _real_is_cuda(tensor)

    @callsite.entry_point
    def is_cpu(tensor: torch.Tensor) -> bool:
        return moves.is_on_cpu(tensor) and not shows_cuda(tensor)

    def make_get_device(original: Function) -> Function:
        return lambda tensor: target.current.index if shows_cuda(tensor) else original(tensor)

    @callsite.entry_point
    def device_for_own_code(tensor: torch.Tensor) -> torch.device:
        return torch.device("cuda", target.current.index) if shows_cuda(tensor) else sides.device_of(tensor)

    @callsite.entry_point
    def true_device(tensor: torch.Tensor) -> Any:
        try:
            caller = _getframe(1)
        except ValueError:  # this is a thread's target
            return real_device(tensor)
        if id(caller.f_code) in optimizer_steps:
            return _plain_device(tensor)
        if device_tests.READS[caller.f_code.co_filename] and (read := device_tests.running_read(caller)):
            return compared_devices.device_for(target, read, tensor, real_device(tensor))
        return real_device(tensor)

    @callsite.entry_point
    def true_is_cpu(tensor: torch.Tensor) -> bool:
        caller = _getframe().f_back
        if caller and device_tests.READS[caller.f_code.co_filename] and (read := device_tests.running_read(caller)):
            return moves.is_on_cpu(tensor) and compared_devices.is_cpu_for(target, read, tensor)
        return moves.is_on_cpu(tensor)

    def watch_tests() -> None:
        patches.set(torch.Tensor, "device", property(true_device))
        if target.device is sides.GPU:
            patches.wrap(torch.Tensor, "is_cpu", lambda _: property(true_is_cpu))

    def name_cuda_in_type(move: moves.Move) -> bool:
        asks_for_the_name = move.operator == "Tensor.type" and move.dtype is None and not move.type_name
        if asks_for_the_name and shows_cuda(move.tensor):
            move.afterwards = as_cuda_type
        return False

    patches.set(torch.Tensor, "is_cuda", property(is_cuda))
    wrap_method(patches, torch.Tensor, "get_device", make_get_device)
    if target.tensor_device == "cuda":
        patches.set(torch.Tensor, "device", property(device_for_own_code))
        patches.wrap(torch.Tensor, "is_cpu", lambda _: property(is_cpu))
        moves.add_handler(patches, name_cuda_in_type, Stage.OBSERVE, ["type"])
    else:
        target.on_first_use.append(watch_tests)


def _optimizer_steps() -> set[int]:
    """The ids of torch's code that reads each parameter's device on every step, and has no use for its side."""
    names = (("adam", "_single_tensor_adam"), ("optimizer", "_default_to_fused_or_foreach"))
    functions = [getattr(import_module(f"torch.optim.{module}"), name, None) for module, name in names]
    codes = [function.__code__ for function in functions if function]
    return {id(part) for code in codes for part in (code, *code.co_consts) if isinstance(part, CodeType)}


def as_cuda_type(name: Any) -> Any:
    return "torch.cuda." + name.removeprefix("torch.").removeprefix("mps.").removeprefix("xpu.")
