"""Weights that Apple's 2-D convolution gets wrong. torch runs a 1-D convolution as a 2-D one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchferry import _torch
from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes import this_mac
from torchferry.fixes.definition import fix
from torchferry.fixes.kernel_guards import guard_kernels, until

SLICED_FILTERS = Rule(
    "sliced-filters",
    "hazard",
    "From macOS 15, a convolution's weight is made contiguous if it is a slice with gaps.",
    "Call `.contiguous()` on the weight, or upgrade to torch 2.14.",
    "made the weight contiguous first",
    "Wrong values and gradients, silently, from macOS 15: the weight's strides are ignored.",
)


@fix(
    SLICED_FILTERS,
    when=until("2.14"),
    issue=192212,
    verified="upstream",
    reproducer="""
    images, weight = torch.randn(2, 128, 16, 64), torch.randn(3, 128, 3, 3, 3)
    on_mps = F.conv2d(images.to('mps'), weight.to('mps')[:, :, 1])
    assert torch.allclose(on_mps.cpu(), F.conv2d(images, weight[:, :, 1]), atol=0.1)
    """,
)
def install_sliced_filters(patches: Patches, log: Log) -> None:
    def packed(weight: Tensor, operator: str) -> Tensor:
        if weight.dim() != 4 or weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last):
            return weight
        # Only slices are confirmed to fail, not transposed or expanded weights.
        span = 1 + sum((length - 1) * step for length, step in zip(weight.shape, weight.stride(), strict=True))
        log.record(SLICED_FILTERS, operator, problem=None if span > weight.numel() else "")
        return weight.contiguous(memory_format=_torch.TORCH._prims_common.suggest_memory_format(weight))

    def forward(native: Function, input: Tensor, weight: Tensor, *args: Any) -> Any:
        return native(input, packed(weight, "aten::convolution"), *args)

    def backward(native: Function, gradient: Tensor, input: Tensor, weight: Tensor, *args: Any) -> Any:
        return native(gradient, input, packed(weight, "aten::convolution_backward"), *args)

    if this_mac.has_macos_15():
        guard_kernels(patches, {"convolution": forward, "convolution_backward": backward})


LONG_FILTERS = Rule(
    "long-filters",
    "hazard",
    "A float32 convolution whose filter is 256 or more long takes one sample at a time.",
    "Convolve one sample at a time, or upgrade to torch 2.14.",
    "convolved one sample at a time",
    "Wrong values, silently, for a batch of several samples and a grouped filter that is 256 or more high.",
)


@fix(
    LONG_FILTERS,
    when=until("2.14"),
    issue=188335,
    verified="upstream",
    reproducer="""
    signals, weight = torch.randn(4, 8, 256, 100), torch.randn(16, 1, 256, 1)
    on_mps = F.conv2d(signals.to('mps'), weight.to('mps'), groups=8)
    assert torch.allclose(on_mps.cpu(), F.conv2d(signals, weight, groups=8), atol=0.05)
    """,
)
def install_long_filters(patches: Patches, log: Log) -> None:
    def forward(native: Function, input: Tensor, weight: Tensor, *args: Any) -> Any:
        is_long = weight.dim() in (3, 4) and max(weight.shape[2:]) >= 256
        *_, is_transposed, _, groups = args
        if not is_long or is_transposed or input.dtype is not torch.float32 or len(input) < 2:
            return native(input, weight, *args)
        # torch 2.14 avoids the kernel for every long filter, but only this shape is confirmed to fail.
        is_confirmed = groups > 1 and weight.dim() == 4 and weight.shape[2] >= 256
        log.record(LONG_FILTERS, "aten::convolution", problem=None if is_confirmed else "")
        return torch.cat([native(sample.clone(), weight, *args) for sample in input.split(1)])

    guard_kernels(patches, {"convolution": forward})
