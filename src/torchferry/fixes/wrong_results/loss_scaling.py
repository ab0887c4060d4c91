"""Kernels that silently undo a gradient scaler's work."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchferry import _torch
from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix
from torchferry.fixes.kernel_guards import guard_alike, guard_kernels, until

_FUSED = "_fused_adam_ _fused_adamw_ _fused_sgd_"

HALF_UNSCALING = Rule(
    "half-unscaling",
    "hazard",
    "A gradient scaler unscales 16-bit gradients in float32, without which they become zero.",
    "Use no scaler with bfloat16 parameters, or upgrade to torch 2.13.",
    "unscaled in float32",
    "The model silently stops learning: unscaling sets 16-bit gradients to zero.",
)


@fix(
    HALF_UNSCALING,
    when=until("2.13"),
    issue=184286,
    verified="upstream",
    reproducer="""
    gradient = torch.full((4,), 6, dtype=torch.bfloat16, device='mps')
    found, inverse = torch.zeros((), device='mps'), torch.full((), 0.5, device='mps')
    torch._amp_foreach_non_finite_check_and_unscale_([gradient], found, inverse)
    assert gradient.tolist() == [3] * 4
    """,
)
def install_unscaling(patches: Patches, log: Log) -> None:
    name = "_amp_foreach_non_finite_check_and_unscale_"

    def unscale(native: Function, gradients: list[Tensor], *args: Tensor) -> None:
        if all(gradient.dtype not in (torch.float16, torch.bfloat16) for gradient in gradients):
            native(gradients, *args)
            return
        log.record(HALF_UNSCALING, f"aten::{name}")
        for gradient in gradients:  # one at a time, to bound the memory
            native([wide := gradient.float()], *args)
            gradient.copy_(wide)

    guard_kernels(patches, {name: unscale})


FUSED_SCALING = Rule(
    "fused-scaling",
    "hazard",
    "A fused optimizer under a gradient scaler gets unscaled gradients, and skips the step after an overflow.",
    "Pass `fused=False`, or upgrade to torch 2.13.",
    "unscaled and checked before the fused kernel",
    "The fused kernel silently ignores the scaler: it steps on scaled gradients, and on infinite ones too.",
)


@fix(
    FUSED_SCALING,
    when=until("2.13"),
    issue=186360,
    verified="upstream",
    reproducer="""
    weight = torch.ones(4, device='mps', requires_grad=True)
    scaler = torch.amp.GradScaler('mps')
    scaler.scale(weight.sum() * float('inf')).backward()
    scaler.step(torch.optim.Adam([weight], fused=True))
    assert weight.tolist() == [1] * 4
    """,
)
def install_fused_scaling(patches: Patches, log: Log) -> None:
    def step(name: str, native: Function, weights: Any, gradients: list[Tensor], *args: Any, **options: Any) -> None:
        scale, found_inf = options.pop("grad_scale", None), options.pop("found_inf", None)
        if scale is not None or found_inf is not None:
            log.record(FUSED_SCALING, f"aten::{name}")
        if found_inf is not None and found_inf.item():
            return  # the optimizer takes back its count of steps itself
        if scale is not None:
            for gradient in gradients:  # in place, as on CUDA, and in float32, since the scale can overflow float16
                gradient.copy_(gradient.float() / scale.squeeze())
        native(weights, gradients, *args, **options)

    operators = _torch.overloads_of(_FUSED, _torch.operators_with("MPS"))
    guard_alike(patches, (operator.removeprefix("aten::") for operator in operators), step)
