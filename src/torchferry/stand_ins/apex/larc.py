"""LARC, which gives any optimizer a learning rate for each tensor by rescaling the gradients."""

from __future__ import annotations

from typing import Any

import torch

_OF_THE_OPTIMIZER = ("state", "state_dict", "load_state_dict", "zero_grad", "add_param_group")


class LARC:
    def __init__(self, optimizer: Any, trust_coefficient: float = 0.02, clip: bool = True, eps: float = 1e-8) -> None:
        self.optim, self.trust_coefficient, self.clip, self.eps = optimizer, trust_coefficient, clip, eps

    def __getattr__(self, name: str) -> Any:
        if name not in _OF_THE_OPTIMIZER:
            raise AttributeError(f"'LARC' object has no attribute {name!r}")
        return getattr(self.optim, name)

    def __repr__(self) -> str:
        return repr(self.optim)

    @property
    def param_groups(self) -> Any:
        return self.optim.param_groups

    @param_groups.setter
    def param_groups(self, groups: Any) -> None:
        self.optim.param_groups = groups

    def step(self) -> None:
        """Rescale the gradients, and step. The decay goes into them here, so the optimizer's is off meanwhile."""
        decays = [group.get("weight_decay", 0) for group in self.param_groups]
        try:
            for group, decay in zip(self.param_groups, decays, strict=True):
                group["weight_decay"] = 0
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self._rescale(parameter.detach(), parameter.grad.detach(), decay, group["lr"])
            self.optim.step()
        finally:
            for group, decay in zip(self.param_groups, decays, strict=True):
                group["weight_decay"] = decay

    def _rescale(self, weight: torch.Tensor, gradient: torch.Tensor, decay: float, rate: float) -> None:
        size, length = weight.norm(), gradient.norm()
        if size != 0 and length != 0:
            trusted = self.trust_coefficient * size / (length + size * decay + self.eps)
            gradient.add_(weight, alpha=decay).mul_((trusted / rate).clamp(max=1) if self.clip else trusted)
