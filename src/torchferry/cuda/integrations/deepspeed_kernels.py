"""The compiled extensions behind DeepSpeed's optimizers, in torch's operators and with its positional arguments.

Its own need a compiler at run time, and some exist only for CUDA.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Kernels:
    def __init__(self, build: Callable[[], Any]) -> None:
        self._build = functools.cache(build)
        self._decouples: dict[int, bool] = {}  # for each DeepSpeedCPUAdam

    def __getattr__(self, name: str) -> Any:
        """Take any other name from the real extension, or fail as building that does."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._build(), name)

    def multi_tensor_adam(
        self, chunk_size: int, skip: Tensor, tensor_lists: list[list[Tensor]], *settings: Any
    ) -> None:
        lr, beta1, beta2, eps, step, decouples, corrects, decay = settings
        for gradient, weight, mean, square in zip(*tensor_lists, strict=True):
            _adam(decouples, step, lr, beta1, beta2, eps, decay, corrects, weight, gradient, mean, square)

    def create_adam(self, number: int, *settings: Any) -> None:
        """Remember whether this optimizer decouples its decay. Each update passes the other settings again."""
        self._decouples[number] = settings[5]

    def destroy_adam(self, number: int) -> None:
        self._decouples.pop(number, None)

    def adam_update(self, number: int, *arguments: Any) -> None:
        _adam(self._decouples[number], *arguments)

    adam_update_scaled = adam_update

    def adam_grad_scale_supported(self) -> bool:
        return True

    def adam_copy_supported(self) -> bool:
        return False

    @torch.no_grad()
    def multi_tensor_lion(
        self, chunk_size: int, skip: Tensor, tensor_lists: list[list[Tensor]], *settings: Any
    ) -> None:
        lr, beta1, beta2, _, decay = settings
        for gradient, weight, mean in zip(*tensor_lists, strict=True):
            wide_mean, wide_gradient = mean.float(), gradient.float()
            is_uphill = wide_mean.lerp(wide_gradient, 1 - beta1) > 0  # unlike `sign`, it never stands still
            weight.copy_(weight.float() * (1 - lr * decay) - lr * (2 * is_uphill.float() - 1))
            mean.copy_(wide_mean.lerp(wide_gradient, 1 - beta2))

    @torch.no_grad()
    def lamb(self, weight: Tensor, copy: Tensor, mean: Tensor, square: Tensor, gradient: Tensor, *settings: Any) -> Any:
        """Make one LAMB update in place, and return the trust ratio."""
        lr, beta1, beta2, most, least, eps, scale, step, is_eps_outside, corrects, decay = settings
        gradient = gradient.to(weight.dtype) / scale
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient.square(), 1 - beta2)
        direction = mean / (square.sqrt() + eps if is_eps_outside else (square + eps).sqrt()) + decay * weight
        size, length = weight.norm(), direction.norm()
        ratio = (size / length).clamp(least, most).masked_fill((size == 0) | (length == 0), 1)
        weight.sub_(direction * ratio * (lr * (1 - beta2**step) ** 0.5 / (1 - beta1**step) if corrects else lr))
        if copy.numel():
            copy.copy_(weight)
        return ratio


@torch.no_grad()
def _adam(
    decouples: bool,
    step: int,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    decay: float,
    corrects: bool,
    weight: Tensor,
    gradient: Tensor,
    mean: Tensor,
    square: Tensor,
    gradient_factor: float = 1.0,
) -> None:
    stored = weight, mean, square
    weight, mean, square = wide = [tensor.float() for tensor in stored]
    gradient = gradient.float() if gradient_factor == 1 else gradient.float() * gradient_factor
    if decay and decouples:
        weight.mul_(1 - lr * decay)
    elif decay:
        gradient = gradient.add(weight, alpha=decay)
    mean.lerp_(gradient, 1 - beta1)
    square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    first, second = (1 - beta1**step, 1 - beta2**step) if corrects else (1, 1)
    weight.addcdiv_(mean, (square / second).sqrt_().add_(eps), value=-lr / first)
    for tensor, result in zip(stored, wide, strict=True):
        if result is not tensor:
            tensor.copy_(result)
