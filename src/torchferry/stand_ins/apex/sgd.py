"""FusedSGD and FusedAdagrad."""

from __future__ import annotations

from typing import Any

from torch.optim.optimizer import required

from torchferry.stand_ins.apex.optimizer import FusedOptimizer, Group, in_float32, widened


class FusedSGD(FusedOptimizer):
    def __init__(
        self,
        params: Any,
        lr: Any = required,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> None:
        for name, value in (("learning rate", lr), ("momentum value", momentum), ("weight_decay value", weight_decay)):
            if value is not required and value < 0:
                raise ValueError(f"Invalid {name}: {value}")
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "nesterov": nesterov})
        self.wd_after_momentum, self.set_grad_none = wd_after_momentum, set_grad_none
        self.materialize_master_grads = materialize_master_grads

    def _update(self) -> None:
        for group in self.param_groups:
            parameters = self._with_gradients(group)
            # apex launches one kernel for each type, and its last parameter tells whether the momentum starts afresh.
            is_first = {parameter.dtype: "momentum_buffer" not in self.state[parameter] for parameter in parameters}
            for parameter in parameters:
                self._descend(group, parameter, is_first[parameter.dtype])

    def _descend(self, group: Group, parameter: Any, is_first: bool) -> None:
        direction, decay, momentum = widened(parameter.grad), group["weight_decay"], group["momentum"]
        with in_float32(parameter, *self._state_of(parameter, "momentum_buffer")) as (weight, velocity):
            if decay and not self.wd_after_momentum:
                direction = direction.add(weight, alpha=decay)
            if momentum:
                if is_first:
                    velocity.copy_(direction)
                else:
                    velocity.mul_(momentum).add_(direction, alpha=1 - group["dampening"])
                direction = direction.add(velocity, alpha=momentum) if group.get("nesterov") else velocity
            if decay and self.wd_after_momentum:
                direction = direction.add(weight, alpha=decay)
            weight.sub_(direction * group["lr"])


class FusedAdagrad(FusedOptimizer):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
    ) -> None:
        super().__init__(params, {"lr": lr, "eps": eps, "weight_decay": weight_decay})
        self.adagrad_w_mode, self.set_grad_none = int(adagrad_w_mode), set_grad_none

    def _update(self) -> None:
        for group in self.param_groups:
            for parameter in self._with_gradients(group):
                gradient, decay = widened(parameter.grad), group["weight_decay"]
                with in_float32(parameter, *self._state_of(parameter, "sum")) as (weight, squares):
                    if decay and not self.adagrad_w_mode:
                        gradient = gradient.add(weight, alpha=decay)
                    direction = gradient / squares.addcmul_(gradient, gradient).sqrt().add_(group["eps"])
                    if decay and self.adagrad_w_mode:
                        direction.add_(weight, alpha=decay)
                    weight.sub_(direction.mul_(group["lr"]))
