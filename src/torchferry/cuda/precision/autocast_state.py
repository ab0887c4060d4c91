"""Which of torch's autocast switches a region uses, and the functions that read and set one without a region.

The CPU has one switch, and plays both the host and the GPU. So CUDA's regions use CUDA's own switch, which no tensor
heeds here, and the follower lends its state to the CPU's for each operator that runs on a GPU.
"""

from __future__ import annotations

import functools
import threading
from typing import Any

import torch

from torchferry import _release, _torch
from torchferry._patch.interceptor import Function, wrap_function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.cuda import sides
from torchferry.cuda.sides.following import Arguments
from torchferry.cuda.target import Target


class _Loan(threading.local):
    hosts_state: tuple[bool, torch.dtype] | None = None  # while the CPU's switch holds CUDA's


_loan = _Loan()


def is_on_loan() -> bool:
    """Return whether the CPU's switch holds CUDA's state, for an operator that is running on a GPU."""
    return _loan.hosts_state is not None


def names_the_gpu(target: Target, device_type: str) -> bool:
    """Return whether a type of device is CUDA, or the real device as a GPU's tensor or a library names it."""
    if device_type.partition(":")[0] in target.absent_types:
        return True
    return target.pretend and (sides.is_gpu(sides.named_by(device_type)) if target.kind == "cpu" else target.was_used)


def switch_of(target: Target, device_type: str) -> str:
    """Return the type of device whose switch serves the one that was named."""
    if device_type.partition(":")[0] not in (target.kind, *target.absent_types):
        return device_type
    is_lent = target.kind == "cpu" and target.pretend and names_the_gpu(target, device_type)
    return "cuda" if is_lent and not _torch.is_compiling() else target.kind  # a tracer's tensors have no sides


def install(patches: Patches, target: Target) -> None:
    if target.kind == "cpu" and target.follower:
        target.follower.cast = _lend
        patches.when_imported("torch.utils.checkpoint", functools.partial(_patch_checkpoint, patches))
    if not _release.HAS_AUTOCAST_BY_DEVICE_NAME or not target.backend.autocast_types(target.device):
        return
    open_region: Any = torch.autocast
    real: Any = _torch.C

    def switch(device_type: str) -> str:
        is_only_the_scripts = device_type in target.absent_types and target.kind != "cpu"
        return device_type if is_only_the_scripts and not target.caller_sees_cuda() else switch_of(target, device_type)

    def prepare(device_type: str) -> None:
        """Choose the type and put CUDA's table in place, as building a region does."""
        is_enabled, dtype = _torch.autocast_state(switch(device_type))
        if is_enabled and device_type in target.absent_types and target.caller_sees_cuda():
            real.set_autocast_dtype(switch(device_type), open_region(device_type, dtype).fast_dtype)

    def set_enabled(*args: Any) -> None:
        device_type = args[0] if len(args) > 1 else "cuda"
        real.set_autocast_enabled(switch(device_type), args[-1])
        prepare(device_type)

    def set_dtype(device_type: str, dtype: torch.dtype) -> None:
        real.set_autocast_dtype(switch(device_type), dtype)
        prepare(device_type)

    def make_decorator(original: Function) -> Function:
        def decorator(*args: Any, device_type: str, **kwargs: Any) -> Any:
            name = target.device.type if device_type in target.absent_types else device_type
            return original(*args, device_type=name, **kwargs)

        return decorator

    answers: dict[str, Function] = {
        "is_autocast_enabled": lambda device_type="cuda": real.is_autocast_enabled(switch(device_type)),
        "get_autocast_dtype": lambda device_type: real.get_autocast_dtype(switch(device_type)),
        "get_autocast_gpu_dtype": lambda: real.get_autocast_dtype(switch("cuda")),
        "set_autocast_enabled": set_enabled,
        "set_autocast_dtype": set_dtype,
        "set_autocast_gpu_dtype": lambda dtype: set_dtype("cuda", dtype),
    }
    for name, answer in answers.items() if target.pretend else ():
        wrap_function(patches, torch, name, lambda _, answer=answer: answer)  # type: ignore[misc]
    wrap_function(patches, torch.amp, "custom_fwd", make_decorator)
    wrap_function(patches, torch.amp, "custom_bwd", make_decorator)


def _lend(side: torch.device, func: Function, args: Arguments, kwargs: dict[str, Any]) -> Any:
    """Make a call with the CPU's switch set as its side's is."""
    outer, before = _loan.hosts_state, _torch.autocast_state("cpu")
    if side is sides.HOST:
        state, _loan.hosts_state = outer or before, None
    else:
        state, _loan.hosts_state = _torch.autocast_state("cuda"), outer or before
    _torch.set_cpu_autocast_state(*state)
    try:
        return func(*args, **kwargs)
    finally:
        _loan.hosts_state = outer
        _torch.set_cpu_autocast_state(*before)


def _patch_checkpoint(patches: Patches, module: Any) -> None:
    """Make activation checkpointing restore CUDA's autocast, beside the CPU's, when it computes again."""

    def make(original: Function) -> Function:
        return lambda *args: "cuda" if (kind := original(*args)) in ("cpu", "mps") else kind

    wrap_method(patches, module, "_infer_device_type", make)
