"""Backward kernels that refuse what the CPU's take, where the same work can stay on the device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix
from torchferry.fixes.kernel_guards import guard_kernels, until

aten: Any = torch.ops.aten

BATCH_NORM_VIEW = Rule(
    "batch-norm-view",
    "limit",
    "BatchNorm's backward pass gets contiguous input where, from macOS 15, it refuses channels_last.",
    "Call `.contiguous()` before the layer, or upgrade to torch 2.14.",
    "made the input contiguous first",
)


@fix(
    BATCH_NORM_VIEW,
    when=until("2.14"),
    since_macos=15,
    issue=188371,
    verified="simulator",
    reproducer="""
    norm = torch.nn.BatchNorm2d(3).to('mps')
    norm(torch.rand(2, 3, 4, 4).to('mps', memory_format=torch.channels_last)).sum().backward()
    assert norm.bias.grad.tolist() == [32] * 3
    """,
)
def install_batch_norm(patches: Patches, log: Log) -> None:
    def backward(native: Function, gradient: Tensor, input: Tensor, *args: Any) -> Any:
        try:
            return native(gradient, input, *args)
        except RuntimeError as refusal:
            if "view size is not compatible" not in str(refusal):
                raise
            problem = f"RuntimeError: {refusal}"
        log.record(BATCH_NORM_VIEW, "aten::native_batch_norm_backward", problem=problem)
        of_input, *others = native(gradient.contiguous(), input.contiguous(), *args)
        return None if of_input is None else torch.empty_like(input).copy_(of_input), *others

    guard_kernels(patches, {"native_batch_norm_backward": backward})


MAX_POOL_SECOND_DERIVATIVE = Rule(
    "max-pool-second-derivative",
    "limit",
    "Max pooling finds its indices again when its gradient is to be differentiated, as in a gradient penalty or MAML.",
    "Pool with `return_indices=True`.",
    "pooled again, with indices",
    "RuntimeError: max_pool2d with `return_indices=False` is not infinitely differentiable.",
)


@fix(
    MAX_POOL_SECOND_DERIVATIVE,
    when=until(None),
    issue=88893,
    verified="simulator",
    reproducer="""
    x = torch.arange(4.0, device='mps').view(1, 2, 2).requires_grad_()
    (slope,) = torch.autograd.grad(F.max_pool2d(x, 2).square().sum(), x, create_graph=True)
    assert torch.autograd.grad(slope.sum(), x)[0].flatten().tolist() == [0, 0, 0, 2]
    """,
)
def install_max_pooling(patches: Patches, log: Log) -> None:
    def record(_: Tensor) -> None:
        log.record(MAX_POOL_SECOND_DERIVATIVE, "aten::max_pool2d_backward")

    def backward(native: Function, gradient: Tensor, input: Tensor, *window: Any) -> Any:
        if not (torch.is_grad_enabled() and gradient.requires_grad):
            return native(gradient, input, *window)
        window += (None, (), 0, 1, False)[len(window) :]  # the defaults, which the second operator lacks
        _, indices = aten.max_pool2d_with_indices(input.detach(), *window)
        gradient = gradient.view_as(gradient)
        gradient.register_hook(record)  # a Mac fails only if the second derivative is taken
        return aten.max_pool2d_with_indices_backward(gradient, input, *window, indices)

    guard_kernels(patches, {"max_pool2d_backward": backward}, "AutogradMPS")
