"""What apex's optimizers share: they compute in float32, whatever type the weights and their state are stored in."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

Group = dict[str, Any]


class FusedOptimizer(torch.optim.Optimizer):
    set_grad_none: bool

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if set_to_none is not None or self.set_grad_none:
            super().zero_grad(set_to_none is not False)
        else:
            super().zero_grad()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            self._update()
        return loss

    def _update(self) -> None:
        raise NotImplementedError

    def _with_gradients(self, group: Group) -> list[Any]:
        parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
        if any(parameter.grad.is_sparse for parameter in parameters):
            raise RuntimeError(f"{type(self).__name__} does not support sparse gradients")
        return parameters

    def _state_of(self, parameter: torch.Tensor, *names: str, dtype: torch.dtype | None = None) -> list[torch.Tensor]:
        state = self.state[parameter]
        for name in names:
            if name not in state:
                state[name] = torch.zeros_like(parameter, dtype=dtype)
        return [state[name] for name in names]

    def _refuse_amsgrad(self, amsgrad: bool) -> None:
        if amsgrad:
            raise RuntimeError(f"{type(self).__name__} does not support the AMSGrad variant.")


def wide_type(tensor: torch.Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype is torch.float64 else torch.float32


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype is wide_type(tensor) else tensor.float()


@contextlib.contextmanager
def in_float32(*tensors: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    """Yield the tensors in float32 or wider, to update in place. A 16-bit one is written back once, at the end."""
    copies = [widened(tensor) for tensor in tensors]
    yield copies
    for tensor, copy in zip(tensors, copies, strict=True):
        if copy is not tensor:
            tensor.copy_(copy)


def count_step(group: Group) -> tuple[Any, Any]:
    """Count a step, and return both moments' bias corrections. The count is the group's, not each parameter's."""
    group.setdefault("step", 0)
    group["step"] += 1  # in place, if it is a tensor
    first, second = (1 - beta ** group["step"] if group["bias_correction"] else 1.0 for beta in group["betas"])
    return first, second
