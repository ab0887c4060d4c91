"""The steps of `SyncBatchNorm`, which only CUDA has kernels for: aten/src/ATen/native/cuda/Normalization.cuh."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _all_but_channels(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _by_channel(values: Tensor | None, input: Tensor, absent: float = 0.0) -> Tensor | float:
    return absent if values is None else values.reshape(-1, *[1] * (input.dim() - 2))


def _stats(input: Tensor, eps: float) -> Any:
    variance, mean = torch.var_mean(_wide(input), _all_but_channels(input), correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats(input: Tensor, means: Tensor, inverse_stds: Tensor, *rest: Any) -> Any:
    running_mean, running_var, momentum, eps, counts = rest
    counts = torch.as_tensor(counts, device=means.device).to(means.dtype).expand(len(means)).reshape(-1, 1)
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    squares = ((inverse_stds**-2 - eps + (means - mean) ** 2) * counts).where(counts > 0, 0).sum(0)
    for running, new in ((running_mean, mean), (running_var, squares / (total - 1))):
        if running is not None:
            running.copy_(running * (1 - momentum) + new * momentum)
    return mean, (squares / total + eps).rsqrt()


def _normalise(input: Tensor, weight: Any, bias: Any, mean: Tensor, inverse_std: Tensor, eps: float) -> Tensor:
    scale = _by_channel(inverse_std, input) * _by_channel(weight, input, 1.0)
    return ((input - _by_channel(mean, input)) * scale + _by_channel(bias, input)).to(input.dtype)


def _backward_sums(gradient: Tensor, input: Tensor, mean: Tensor, inverse_std: Tensor, *rest: Any) -> Any:
    weight, of_input, of_weight, of_bias = rest
    plain = _wide(gradient).sum(_all_but_channels(input))
    centred = (gradient * (input - _by_channel(mean, input))).sum(_all_but_channels(input))
    return (
        *((plain, centred) if of_input else (None, None)),
        (centred * inverse_std).to(weight.dtype) if of_weight else None,
        plain.to(weight.dtype, copy=True) if of_bias else None,
    )


def _backward(gradient: Tensor, input: Tensor, mean: Tensor, inverse_std: Tensor, *rest: Any) -> Tensor:
    weight, plain, centred, counts = rest
    slope = _by_channel(inverse_std**2 * centred / counts.sum(), input)
    result = gradient - _by_channel(plain / counts.sum(), input) - (input - _by_channel(mean, input)) * slope
    return (result * _by_channel(inverse_std, input) * _by_channel(weight, input, 1.0)).to(input.dtype)


KERNELS = {
    "batch_norm_stats": _stats,
    "batch_norm_gather_stats": _gather_stats,
    "batch_norm_gather_stats_with_counts": _gather_stats,
    "batch_norm_elemt": _normalise,
    "batch_norm_backward_reduce": _backward_sums,
    "batch_norm_backward_elemt": _backward,
}
