"""Fused optimizers, which are meant to unscale and to skip on the device, so that the host need not wait."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from torchferry import _release, devices


def takes_scaler(optimizer: Any) -> bool:
    """Return whether the optimizer follows the older convention, under which `step` is given the scaler itself."""
    return "grad_scaler" in inspect.signature(optimizer.step).parameters


def uses_mps(optimizer: torch.optim.Optimizer) -> bool:
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return bool(devices.BACKENDS["mps"].count()) and any(parameter.is_mps for parameter in parameters)


def mps_obeys_scaler() -> bool:
    """Return whether MPS's fused optimizers honour `grad_scale` and `found_inf`, by trying them."""
    # They ignored both until pytorch/pytorch#186360, and a version cannot tell whether a nightly build has that.
    if not _release.MPS_OPTIMIZERS_CAN_SKIP:
        return False
    skipped, stepped, gradient, one = (torch.ones(1, dtype=torch.float32, device="mps") for _ in range(4))
    options: dict[str, Any] = {"lr": 1.0, "weight_decay": 0.0, "maximize": False}
    sgd: dict[str, Any] = {"momentum": 0.0, "dampening": 0.0, "nesterov": False, "is_first_step": False}
    adam: dict[str, Any] = {"beta1": 0.9, "beta2": 0.9, "eps": 1e-8, "amsgrad": False, "found_inf": one[0]}
    for kernel in (torch._fused_adam_, torch._fused_adamw_):
        kernel([skipped], [gradient], [one.clone()], [one.clone()], [], [one[0]], **options, **adam)
    torch._fused_sgd_([stepped], [gradient], [], **options, **sgd, grad_scale=one[0] * 2)
    return torch.cat([skipped, stepped]).tolist() == [1.0, 0.5]
