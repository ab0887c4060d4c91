"""Unscaling and the scale's update: torch's fused kernels, and a portable path with bit-identical results."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Iterable
from typing import Any

import torch

from torchferry import _release, _torch

_KERNELS = ("aten::_amp_foreach_non_finite_check_and_unscale_", "aten::_amp_update_scale_")


@functools.cache
def has_fused(device_type: str) -> bool:
    return all(_torch.has_kernel(name, device_type.upper()) for name in _KERNELS)


def copy_to(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return the tensor on a device. Only a copy between CUDA devices is asynchronous, since no other safely can be."""
    if tensor.device == device:
        return tensor
    return tensor.to(device, non_blocking=tensor.device.type == device.type == "cuda")


def gradients_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [gradient for group in optimizer.param_groups for p in group["params"] if (gradient := p.grad) is not None]


def unscale(
    gradients: list[torch.Tensor], inverse: torch.Tensor, allow_float16: bool
) -> dict[torch.device, torch.Tensor]:
    """Multiply in place by `inverse`. Returns a flag per device: 1 if any value there is not finite."""
    groups = _by_device_and_type(gradients)
    if not allow_float16 and any(dtype is torch.float16 for _, dtype in groups):
        raise ValueError(
            "Attempting to unscale FP16 gradients. Keep the parameters in float32 (`model.float()`) "
            "and let autocast run the forward pass in float16."
        )
    flags: dict[torch.device, torch.Tensor] = {}
    shards: list[Any] = []
    if _torch.is_distributed() and set(map(type, gradients)) != {torch.Tensor}:
        shards = [gradient for gradient in gradients if _torch.is_dtensor(gradient)]
    with torch.set_grad_enabled(False):
        for (device, dtype), group in groups.items():
            if device not in flags:
                flags[device] = torch.zeros((), dtype=torch.float32, device=device)
            if shards:
                group = [g.to_local() if _torch.is_dtensor(g) else g for g in group]
            _unscale_group(group, dtype, flags[device], copy_to(inverse, device), device.type)
    # Each rank has seen only its own shards.
    for mesh, device in {shard.device_mesh: shard.device for shard in shards}.items():
        for axis in range(mesh.ndim):
            torch.distributed.all_reduce(flags[device], torch.distributed.ReduceOp.MAX, mesh.get_group(axis))
    return flags


def _by_device_and_type(gradients: list[torch.Tensor]) -> dict[tuple[torch.device, torch.dtype], list[Any]]:
    # Reading each tensor's attributes in Python would be most of a small step's cost.
    if gradients and _release.GROUPS_TENSORS_IN_CPP:
        grouped = _torch.C._group_tensors_by_device_and_dtype([gradients], False)
        # Some releases key a group by its type's name, so ask its first tensor.
        return {(lists[0][0].device, lists[0][0].dtype): lists[0] for lists, _ in grouped.values()}
    groups: dict[tuple[torch.device, torch.dtype], list[Any]] = {}
    for gradient in gradients:
        groups.setdefault((gradient.device, gradient.dtype), []).append(gradient)
    return groups


def _unscale_group(
    group: list[torch.Tensor], dtype: torch.dtype, flag: torch.Tensor, inverse: torch.Tensor, device_type: str
) -> None:
    kernel: Any = torch._amp_foreach_non_finite_check_and_unscale_
    is_faulty = device_type == "mps" and dtype in (torch.float16, torch.bfloat16) and not _release.MPS_UNSCALES_16_BITS
    is_lacking = device_type == "cuda" and dtype is torch.bfloat16
    if is_faulty or is_lacking or not has_fused(device_type):
        kernel = _unscale_portably
    elif device_type in ("cpu", "cuda") and not dtype.is_complex:
        # Looking for sparse gradients would add a tenth. The dispatcher refuses one before anything has changed.
        try:
            kernel(group, flag, inverse)
            return
        except NotImplementedError:
            if not any(gradient.is_sparse for gradient in group):
                raise
    kernel([_real_values(gradient) for gradient in group], flag, inverse)


def _real_values(gradient: torch.Tensor) -> torch.Tensor:
    if gradient.is_sparse:
        if gradient.dtype is torch.float16:
            gradient.copy_(gradient.coalesce())  # finite duplicate entries can overflow when summed
        gradient = gradient._values()
    return torch.view_as_real(gradient) if gradient.is_complex() else gradient


def _unscale_portably(gradients: list[torch.Tensor], flag: torch.Tensor, inverse: torch.Tensor) -> None:
    finite = torch.stack([gradient.isfinite().all() for gradient in gradients]).all()
    flag.masked_fill_(~finite, 1.0)
    for gradient in gradients:
        if gradient.element_size() < 4:
            gradient.copy_(gradient.float() * inverse)  # one rounding, as in the fused kernel
        else:
            gradient.mul_(inverse)


def combine(flags: Iterable[torch.Tensor], device: torch.device) -> torch.Tensor:
    return functools.reduce(torch.maximum, [copy_to(flag, device) for flag in flags])


def next_scale(
    scale: float, clean_steps: int, overflowed: bool, growth: float, backoff: float, interval: int
) -> tuple[float, int]:
    """Return the next scale and count of clean steps. Like torch, multiply in float64 and round to float32."""
    if overflowed:
        return ctypes.c_float(scale * backoff).value, 0
    if clean_steps + 1 != interval:
        return scale, clean_steps + 1
    grown = ctypes.c_float(scale * growth).value
    return grown if math.isfinite(grown) else scale, 0
