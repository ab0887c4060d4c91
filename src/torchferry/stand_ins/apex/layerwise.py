"""FusedLAMB and FusedNovoGrad, which scale each tensor's update by a norm."""

from __future__ import annotations

from typing import Any

import torch

from torchferry.stand_ins.apex.adam import MOMENTS, adam_direction
from torchferry.stand_ins.apex.optimizer import FusedOptimizer, Group, count_step, in_float32, widened


class FusedLAMB(FusedOptimizer):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
    ) -> None:
        self._refuse_amsgrad(amsgrad)
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        defaults |= {"weight_decay": weight_decay, "grad_averaging": grad_averaging, "max_grad_norm": max_grad_norm}
        super().__init__(params, defaults)
        self.adam_w_mode, self.set_grad_none, self.use_nvlamb = int(adam_w_mode), set_grad_none, use_nvlamb

    def _update(self) -> None:
        excess = self._excess_of_the_gradients()
        for group in self.param_groups:
            corrections = count_step(group)
            for parameter in self._with_gradients(group):
                gradient, moments = widened(parameter.grad) / excess, self._state_of(parameter, *MOMENTS)
                with in_float32(parameter) as (weight,):
                    direction = adam_direction(group, corrections, gradient, weight, moments, bool(self.adam_w_mode))
                    parameter.grad.copy_(direction)  # the kernel keeps it there, where a script may read it
                    if self.use_nvlamb or group["weight_decay"]:
                        size, length = weight.norm(), direction.norm()
                        direction.mul_((size / length).masked_fill_((size == 0) | (length == 0), 1))
                    weight.sub_(direction.mul_(group["lr"]))

    def _excess_of_the_gradients(self) -> Any:
        """Return how many times the gradients' total norm is over the constructor's limit (no group's), or else 1."""
        norms = [widened(p.grad).norm() for group in self.param_groups for p in self._with_gradients(group)]
        if not norms:
            return 1
        total, limit = torch.stack(norms).norm(), self.defaults["max_grad_norm"]
        return (total / limit).masked_fill_(~(total > limit), 1)


class FusedNovoGrad(FusedOptimizer):
    """NovoGrad. A group's "exp_avg_sq" holds two vectors of running norms: for 16-bit parameters, and the others."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        self._refuse_amsgrad(amsgrad)
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        defaults |= {"weight_decay": weight_decay, "grad_averaging": grad_averaging}
        super().__init__(params, {**defaults, "norm_type": norm_type, "init_zero": init_zero})
        self.moment_mode, self.set_grad_none = int(not reg_inside_moment), set_grad_none

    def _update(self) -> None:
        for group in self.param_groups:
            first, second = count_step(group)
            parameters = self._with_gradients(group)
            by_width = [[p for p in parameters if (p.element_size() == 2) == is_narrow] for is_narrow in (True, False)]
            norms = [self._norms_of(group, alike) for alike in by_width]
            before = group.get("exp_avg_sq") or [now * (not group["init_zero"]) for now in norms]
            group["exp_avg_sq"] = [self._blend(group, *pair) for pair in zip(before, norms, strict=True)]
            for alike, running in zip(by_width, group["exp_avg_sq"], strict=True):
                for parameter, divisor in zip(alike, running / second**0.5 + group["eps"], strict=True):
                    self._descend(group, parameter, divisor, first)

    def _norms_of(self, group: Group, parameters: list[Any]) -> torch.Tensor:
        if group["norm_type"] not in (0, 2):
            raise RuntimeError("FusedNovoGrad only support l2/inf norm now.")
        norms = [widened(p.grad).norm() if group["norm_type"] else p.grad.abs().max() for p in parameters]
        device = group["params"][0].device if group["params"] else None
        return torch.stack(norms).float() if norms else torch.zeros(0, device=device)

    def _blend(self, group: Group, before: torch.Tensor, now: torch.Tensor) -> torch.Tensor:
        if len(before) != len(now):
            raise RuntimeError("FusedNovoGrad needs gradients for the same parameters at every step")
        beta, before = group["betas"][1], before.to(now.device)
        if group["norm_type"] == 0:
            return beta * before + (1 - beta) * now
        return (beta * before.square() + (1 - beta) * now.square()).sqrt()

    def _descend(self, group: Group, parameter: Any, divisor: torch.Tensor, correction: float) -> None:
        gradient, beta, decay = widened(parameter.grad), group["betas"][0], group["weight_decay"]
        with in_float32(parameter, *self._state_of(parameter, "exp_avg")) as (weight, mean):
            if self.moment_mode == 0:
                gradient = (gradient / divisor).add_(weight, alpha=decay)
            direction = mean.mul_(beta).add_(gradient, alpha=1 - beta if group["grad_averaging"] else 1) / correction
            if self.moment_mode == 1:
                direction.div_(divisor).add_(weight, alpha=decay)
            weight.sub_(direction.mul_(group["lr"]))
