"""Checking a scaler's options."""

from __future__ import annotations

import math
import numbers

import torch

from torchferry import _torch, devices


def require(condition: bool, rule: str, given: object) -> None:
    if not condition:
        raise ValueError(f"GradScaler: {rule} (got {given!r})")


def check_device(device: object) -> None:
    """Raise if `device` is neither a name nor a possible index: `torch.cuda.amp.GradScaler` takes the scale first."""
    is_name = isinstance(device, torch.device) or (isinstance(device, str) and not device[:1].isdecimal())
    if device is not None and not is_name:
        ranks = torch.distributed.get_world_size() if _torch.is_distributed() else 1
        count = max(ranks, *(backend.count() for backend in devices.BACKENDS.values()))
        is_index = str(device).isdecimal() and int(str(device)) < count
        require(is_index, "the first argument is the device; pass the scale as init_scale=", device)


def check_rule(init_scale: float, growth_factor: float, backoff_factor: float, growth_interval: int) -> None:
    require(0 < init_scale < math.inf, "init_scale must be positive and finite, such as 65536.0", init_scale)
    require(growth_factor > 1, "growth_factor must be above 1, such as 2.0", growth_factor)
    require(0 < backoff_factor < 1, "backoff_factor must lie between 0 and 1, such as 0.5", backoff_factor)
    require(growth_interval >= 1, "growth_interval must be at least 1 step, such as 2000", growth_interval)


def check_new_scale(new_scale: object) -> None:
    if isinstance(new_scale, torch.Tensor):
        valid = new_scale.numel() == 1 and not new_scale.requires_grad
        require(valid, "new_scale must be a number, or a tensor of one element that needs no gradient", new_scale)
    else:
        require(isinstance(new_scale, numbers.Real) and float(new_scale) > 0, "new_scale must be above 0", new_scale)
