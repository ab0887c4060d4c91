"""Backward kernels that skip or misapply part of their work."""

from __future__ import annotations

import itertools
from typing import Any

from torch import Tensor

from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix
from torchferry.fixes.kernel_guards import guard_kernels, until

FROZEN_LAYER_NORM = Rule(
    "frozen-layer-norm",
    "hazard",
    "LayerNorm's parameters get their gradients although its input needs none.",
    "Call `.requires_grad_()` on the input, or upgrade to torch 2.13.",
    "computed the input's gradient too",
    "Wrong gradients, silently, for the weight and bias when the input does not require grad.",
)


@fix(
    FROZEN_LAYER_NORM,
    when=until("2.13"),
    issue=183825,
    verified="upstream",
    reproducer="""
    norm = torch.nn.LayerNorm(4).to('mps')
    norm(torch.randn(3, 4, device='mps')).sum().backward()
    assert norm.bias.grad.tolist() == [3] * 4
    """,
)
def install_layer_norm(patches: Patches, log: Log) -> None:
    def backward(native: Function, *args: Any) -> Any:
        for_input, *for_parameters = args[-1]
        if for_input or not any(for_parameters):
            return native(*args)
        log.record(FROZEN_LAYER_NORM, "aten::native_layer_norm_backward")
        return None, *native(*args[:-1], [True, *for_parameters])[1:]

    guard_kernels(patches, {"native_layer_norm_backward": backward})


WEIGHTED_BCE = Rule(
    "weighted-bce",
    "hazard",
    "The backward pass of unreduced `binary_cross_entropy` takes its tensors flattened if they have an axis of 1.",
    "Use `binary_cross_entropy_with_logits`, or upgrade to torch 2.10.",
    "flattened the tensors first",
    "Wrong gradients, silently, or an abort: axes of 1 are dropped from the input but not from the gradient.",
)


@fix(
    WEIGHTED_BCE,
    when=until("2.10"),
    issue=166746,
    verified="upstream",
    reproducer="""
    def gradient(device):
        x, weights = torch.full((4, 1, 1), 0.5, device=device, requires_grad=True), torch.arange(4.0, device=device)
        F.binary_cross_entropy(x, torch.ones_like(x), reduction='none').backward(weights.view(4, 1, 1))
        return x.grad.cpu()
    assert torch.allclose(gradient('mps'), gradient('cpu'), atol=1e-4)
    """,
)
def install_bce(patches: Patches, log: Log) -> None:
    def backward(
        native: Function, gradient: Tensor, input: Tensor, target: Tensor, weight: Tensor | None = None, *args: Any
    ) -> Any:
        # Without its leading axes of 1, the input still lines up with the gradient.
        shape = list(itertools.dropwhile(lambda length: length == 1, gradient.shape))
        if 1 not in shape:
            return native(gradient, input, target, weight, *args)
        # Only three axes or more are confirmed to fail.
        log.record(WEIGHTED_BCE, "aten::binary_cross_entropy_backward", problem=None if len(shape) > 2 else "")
        tensors = gradient, input, target, weight
        flat = [None if tensor is None else tensor.expand_as(input).flatten() for tensor in tensors]
        return native(*flat, *args).view(input.shape)

    guard_kernels(patches, {"binary_cross_entropy_backward": backward})
