"""Which type an autocast region runs in."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from torchferry import _torch, devices

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Choice(NamedTuple):
    dtype: torch.dtype
    reason: str = ""  # why it is not the type that was wanted


@functools.cache
def _native_types(device: torch.device) -> tuple[torch.dtype, ...]:
    """Return the 16-bit types that the device autocasts to natively. bfloat16 is first: it needs no loss scaling."""
    able = devices.capabilities(device)
    native = {torch.bfloat16: able.native_bfloat16, torch.float16: able.native_float16}
    runnable = devices.backend_of(device).autocast_types(device)
    return tuple(dtype for dtype in native if native[dtype] and dtype in runnable)


def fastest(device: torch.device) -> torch.dtype:
    return (*_native_types(device), torch.float32)[0]


@functools.cache
def choose(device: torch.device, wanted: torch.dtype, insist: bool) -> Choice:
    """Choose `wanted` if the hardware has it or, with `insist`, if torch can run it at all; else a safe substitute."""
    if wanted is torch.float32 or wanted in _native_types(device):
        return Choice(wanted)
    name = _torch.dtype_name(wanted)
    if wanted not in devices.backend_of(device).autocast_types(device):
        reason = f"torch {torch.__version__} cannot autocast to {name} on this {device.type}"
    elif insist:
        return Choice(wanted)
    else:
        reason = f"this {device.type} only emulates {name}"
    # A program written for bfloat16 has no scaler, so float16 would underflow or overflow unnoticed.
    safe = wanted is torch.float16 and torch.bfloat16 in _native_types(device)
    return Choice(torch.bfloat16 if safe else torch.float32, reason)
