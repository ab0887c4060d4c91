"""The functions that read and set CUDA's autocast state without a region."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from torchferry import _torch
from torchferry._patch.interceptor import Function, wrap_function
from torchferry._patch.ledger import Patches
from torchferry.cuda import sides
from torchferry.cuda.namespace import answer_own_code
from torchferry.cuda.target import Target


def install(patches: Patches, target: Target, in_host_region: Callable[[], bool]) -> None:
    kind = target.device.type
    if _torch.VERSION < (2, 4):
        if kind == "cpu":
            answer_own_code(patches, target, torch, "is_autocast_enabled", torch.is_autocast_cpu_enabled)
        return
    if not target.backend.autocast_types(target.device):
        return
    is_enabled, get_dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    set_enabled, set_dtype = torch.set_autocast_enabled, torch.set_autocast_dtype
    open_region: Any = torch.autocast

    def real(device_type: str) -> str:
        return kind if device_type in target.absent_types else device_type

    def is_enabled_for(device_type: str = "cuda") -> bool:
        if kind == "cpu" and (device_type in target.absent_types or sides.is_literally_cpu(device_type)):
            return is_enabled(kind) and in_host_region() == (device_type == "cpu")
        return is_enabled(real(device_type))

    def dtype_for(device_type: str = "cuda") -> torch.dtype:
        # Outside a region the script expects CUDA's default, which it may pass to the next one.
        return get_dtype(real(device_type) if is_enabled(kind) else device_type)

    def switch(*args: Any) -> None:
        device_type, enabled = args[0] if len(args) > 1 else "cuda", args[-1]
        if enabled and device_type in target.absent_types and not is_enabled(kind):
            set_dtype(kind, open_region(device_type).fast_dtype)  # building a region chooses the type and the table
        set_enabled(real(device_type), enabled)

    def choose_dtype(device_type: str, dtype: torch.dtype) -> None:
        set_dtype(device_type, dtype)
        if device_type in target.absent_types and is_enabled_for(device_type):
            set_dtype(kind, open_region(device_type, dtype).fast_dtype)

    def make_decorator(original: Function) -> Function:
        return lambda *args, device_type, **kwargs: original(*args, device_type=real(device_type), **kwargs)

    answers: dict[str, Function] = {
        "is_autocast_enabled": is_enabled_for,
        "get_autocast_dtype": dtype_for,
        "get_autocast_gpu_dtype": dtype_for,
        "set_autocast_enabled": switch,
        "set_autocast_dtype": choose_dtype,
        "set_autocast_gpu_dtype": lambda dtype: choose_dtype("cuda", dtype),
    }
    for name, answer in answers.items():
        answer_own_code(patches, target, torch, name, answer)
    wrap_function(patches, torch.amp, "custom_fwd", make_decorator)
    wrap_function(patches, torch.amp, "custom_bwd", make_decorator)
