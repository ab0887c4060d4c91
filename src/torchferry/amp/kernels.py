"""Unscaling and the scale's update: torch's fused kernels, and a portable path with bit-identical results."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from torchferry import _torch

_KERNELS = ("aten::_amp_foreach_non_finite_check_and_unscale_", "aten::_amp_update_scale_")


@functools.cache
def has_fused(device_type: str) -> bool:
    return all(_torch.has_kernel(name, device_type.upper()) for name in _KERNELS)


def copy_to(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy to a device. The copy blocks, since only one between CUDA devices is safe to make asynchronously."""
    if tensor.device == device:
        return tensor
    return tensor.to(device, non_blocking=tensor.device.type == device.type == "cuda")


def gradients_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [
        _sparse_values(parameter) if gradient.is_sparse else gradient
        for group in optimizer.param_groups
        for parameter in group["params"]
        if (gradient := parameter.grad) is not None
    ]


def _sparse_values(parameter: Any) -> torch.Tensor:
    if parameter.grad.dtype is torch.float16:
        parameter.grad = parameter.grad.coalesce()  # finite duplicate entries can overflow when summed
    return parameter.grad._values()


def unscale(
    gradients: Sequence[torch.Tensor], inverse: torch.Tensor, allow_float16: bool
) -> dict[torch.device, torch.Tensor]:
    """Multiply in place by `inverse`. Returns a flag per device: 1 if any value there is not finite."""
    if not gradients:
        return {}
    # Reading two attributes per tensor is most of a small step's cost, so the common case reads no more.
    kinds = {(gradient.device, gradient.dtype) for gradient in gradients}
    if not allow_float16 and any(dtype is torch.float16 for _, dtype in kinds):
        raise ValueError(
            "Attempting to unscale FP16 gradients. Keep the parameters in float32 (`model.float()`) "
            "and let autocast run the forward pass in float16."
        )
    groups: dict[tuple[torch.device, torch.dtype], Sequence[torch.Tensor]] = {}
    for kind in sorted(kinds, key=str):
        groups[kind] = gradients if len(kinds) == 1 else [g for g in gradients if (g.device, g.dtype) == kind]
    flags = {device: torch.zeros((), dtype=torch.float32, device=device) for device, _ in groups}
    meshes: dict[Any, torch.device] = {}
    with torch.no_grad():
        for (device, dtype), group in groups.items():
            if set(map(type, group)) != {torch.Tensor}:
                meshes.update((g.device_mesh, device) for g in group if _torch.is_dtensor(g))  # type: ignore[attr-defined]
                group = [g.to_local() if _torch.is_dtensor(g) else g for g in group]  # type: ignore[attr-defined]
            if dtype.is_complex:
                group = [torch.view_as_real(gradient) for gradient in group]
            _kernel_for(device, dtype)(list(group), flags[device], copy_to(inverse, device))
    for mesh, device in meshes.items():  # each rank has seen only its own shards
        for axis in range(mesh.ndim):
            torch.distributed.all_reduce(flags[device], torch.distributed.ReduceOp.MAX, mesh.get_group(axis))
    return flags


def _kernel_for(device: torch.device, dtype: torch.dtype) -> Callable[..., None]:
    # MPS's kernel zeroed 16-bit gradients until pytorch/pytorch#184286.
    is_faulty = device.type == "mps" and dtype in (torch.float16, torch.bfloat16) and _torch.VERSION < (2, 13)
    return (
        torch._amp_foreach_non_finite_check_and_unscale_
        if has_fused(device.type) and not is_faulty
        else _unscale_portably
    )


def _unscale_portably(gradients: list[torch.Tensor], flag: torch.Tensor, inverse: torch.Tensor) -> None:
    finite = torch.stack([gradient.isfinite().all() for gradient in gradients]).all()
    flag.masked_fill_(~finite, 1.0)
    for gradient in gradients:
        if gradient.element_size() < 4:
            gradient.copy_(gradient.float() * inverse)  # one rounding, as in the fused kernel
        else:
            gradient.mul_(inverse)


def combine(flags: Iterable[torch.Tensor], device: torch.device) -> torch.Tensor:
    return functools.reduce(torch.maximum, (copy_to(flag, device) for flag in flags))


def next_scale(
    scale: float, clean_steps: int, overflowed: bool, growth: float, backoff: float, interval: int
) -> tuple[float, int]:
    """The next scale and count of clean steps. Like torch, multiply in double precision and round to float32."""
    if overflowed:
        return ctypes.c_float(scale * backoff).value, 0
    if clean_steps + 1 != interval:
        return scale, clean_steps + 1
    grown = ctypes.c_float(scale * growth).value
    return grown if math.isfinite(grown) else scale, 0
