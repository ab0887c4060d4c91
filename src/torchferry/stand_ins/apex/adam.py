"""FusedAdam, which unlike torch's Adam decouples its weight decay by default."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from torchferry.stand_ins.apex.optimizer import FusedOptimizer, Group, count_step, in_float32, wide_type, widened
from torchferry.stand_ins.definition import refuse_arguments

MOMENTS = ("exp_avg", "exp_avg_sq")


def adam_direction(
    group: Group,
    corrections: tuple[Any, Any],
    gradient: torch.Tensor,
    weight: torch.Tensor,
    moments: list[torch.Tensor],
    decouples: bool,
) -> torch.Tensor:
    """Advance both moments, and return the update before the learning rate. LAMB starts from it too."""
    (beta1, beta2), decay = group["betas"], group["weight_decay"]
    if decay and not decouples:
        gradient = gradient.add(weight, alpha=decay)
    with in_float32(*moments) as (mean, square):
        mean.mul_(beta1).add_(gradient, alpha=1 - beta1 if group.get("grad_averaging", True) else 1)
        square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        direction = (mean / corrections[0]).div_((square / corrections[1]).sqrt_().add_(group["eps"]))
    return direction.add_(weight, alpha=decay) if decay and decouples else direction


class FusedAdam(FusedOptimizer):
    def __init__(
        self,
        params: Any,
        lr: Any = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        self._refuse_amsgrad(amsgrad)
        if master_weights and not capturable:
            raise RuntimeError("Master weights is currently only supported with the capturable version.")
        self.adam_w_mode, self.set_grad_none = int(adam_w_mode), set_grad_none
        self.capturable = self._step_supports_amp_scaling = capturable
        self.master_weights = master_weights
        self.param_groups_master: list[Group] = []
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, {**defaults, "weight_decay": weight_decay})

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        masters = [widened(weight.detach()).clone() if self.master_weights else None for weight in group["params"]]
        self.param_groups_master.append({"params": masters})
        self._keep_on_the_device(group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state, and keep the moments in float32 or wider. torch would round them to the parameter's type."""
        super().load_state_dict(state_dict)
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            self._keep_on_the_device(group)
            for parameter, key in zip(group["params"], saved["params"], strict=True):
                for name in MOMENTS if state_dict["state"].get(key) else ():
                    moment = state_dict["state"][key][name]
                    self.state[parameter][name] = moment.to(parameter.device, wide_type(parameter), copy=True)

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        grads: Any = None,
        output_params: Any = None,
        scale: Any = None,
        grad_norms: Any = None,
        grad_scaler: Any = None,
    ) -> Any:
        if any(argument is not None for argument in (grads, output_params, scale, grad_norms)):
            raise RuntimeError("FusedAdam has been updated. Build it as torch.optim.Adam, and call step() plainly.")
        refuse_arguments("apex.optimizers.FusedAdam.step", grad_scaler=grad_scaler is not None and not self.capturable)
        loss = closure() if closure else None
        loss_scale = None
        if grad_scaler is not None:
            state = grad_scaler._per_optimizer_states[id(self)]
            if state["stage"].name != "UNSCALED":
                grad_scaler._check_inf_per_device(self)
                loss_scale = grad_scaler._get_scale_async()
            if any(state["found_inf_per_device"].values()):
                return loss
        with torch.no_grad():
            for number, group in enumerate(self.param_groups):
                if group["params"]:
                    self._update_group(group, self._masters_of(number), loss_scale)
        return loss

    def _masters_of(self, number: int) -> dict[torch.Tensor, torch.Tensor]:
        """Return the master weight of each parameter in a group. bfloat16 ones have none, as in apex's kernel."""
        if not self.master_weights:
            return {}
        pairs = zip(self.param_groups[number]["params"], self.param_groups_master[number]["params"], strict=True)
        return {parameter: master for parameter, master in pairs if parameter.dtype is not torch.bfloat16}

    def _update_group(self, group: Group, masters: dict[torch.Tensor, torch.Tensor], loss_scale: Any) -> None:
        if self.capturable and "step" not in group:
            group["step"] = torch.zeros(1, dtype=torch.int32, device=group["params"][0].device)
        first, second = (value[0] if torch.is_tensor(value) else value for value in count_step(group))
        for parameter in self._with_gradients(group):
            gradient = widened(parameter.grad) if loss_scale is None else widened(parameter.grad) / loss_scale
            moments = self._state_of(parameter, *MOMENTS, dtype=wide_type(parameter))
            with in_float32(masters.get(parameter, parameter)) as (weight,):
                direction = adam_direction(group, (first, second), gradient, weight, moments, bool(self.adam_w_mode))
                weight.sub_(direction.mul_(group["lr"]))
            if parameter in masters:
                parameter.copy_(weight)

    def _keep_on_the_device(self, group: Group) -> None:
        """If capturable, hold the rate and the step in tensors, since a replayed graph sees only changes to those."""
        for name, dtype, shape in (("lr", torch.float32, ()), ("step", torch.int32, (1,))):
            if self.capturable and group["params"] and name in group:
                group[name] = torch.as_tensor(group[name]).to(group["params"][0].device, dtype).reshape(shape)
