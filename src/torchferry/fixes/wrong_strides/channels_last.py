"""Kernels that read a channels_last tensor's memory as if it were laid out in another way."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchferry import _release, _torch
from torchferry._patch.interceptor import Function
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes import this_mac
from torchferry.fixes.definition import fix
from torchferry.fixes.kernel_guards import guard_alike, guard_kernels, until


def _looks_channels_last(tensor: Tensor) -> bool:
    """Return whether the strides are in channels_last order, which is how the kernels judge. A slice counts too."""
    return (
        tensor.dim() == 4
        and tensor.stride(1) == 1
        and _torch.TORCH._prims_common.suggest_memory_format(tensor) == torch.channels_last
    )


def _is_channels_last(tensor: Tensor) -> bool:
    """Return whether the kernels take a tensor for channels_last, unless it is contiguous too and reads alike."""
    if tensor.is_contiguous() or not _looks_channels_last(tensor):
        return False
    return not _release.MPS_CHECKS_CHANNELS_LAST_IS_DENSE or tensor.is_contiguous(memory_format=torch.channels_last)


BATCH_NORM_GRADIENTS = Rule(
    "batch-norm-gradients",
    "hazard",
    "BatchNorm's backward pass gets contiguous input in place of channels_last, whose gradients can be silently wrong.",
    "Call `.contiguous()` before the layer, or upgrade to torch 2.14.",
    "made the input contiguous first",
    "Wrong gradients, silently: the backward pass reads a channels_last input in the wrong order.",
)


@fix(
    BATCH_NORM_GRADIENTS,
    when=until("2.14"),
    issue=175189,
    verified="upstream",
    reproducer="""
    images, weights = torch.randn(2, 4, 8, 8, 8)
    def gradient(device):
        norm = torch.nn.BatchNorm2d(8).to(device)
        norm(images.to(device).contiguous(memory_format=torch.channels_last)).backward(weights.to(device))
        return norm.weight.grad.cpu()
    assert torch.allclose(gradient('mps'), gradient('cpu'), atol=1e-2)
    """,
)
def install_batch_norm(patches: Patches, log: Log) -> None:
    def backward(native: Function, gradient: Tensor, input: Tensor, *args: Any) -> Any:
        if not _is_channels_last(input) or _is_refused(input):
            return native(gradient, input, *args)
        log.record(BATCH_NORM_GRADIENTS, "aten::native_batch_norm_backward")
        of_input, *others = native(gradient.contiguous(), input.contiguous(), *args)
        return None if of_input is None else of_input.contiguous(memory_format=torch.channels_last), *others

    guard_kernels(patches, {"native_batch_norm_backward": backward})


def _is_refused(input: Tensor) -> bool:
    """Return whether BatchNorm's backward kernel raises: from macOS 15, if it cannot view the input as (N, H, W, C)."""
    if not this_mac.has_macos_15():
        return False
    try:
        input.view(input.permute(0, 2, 3, 1).shape)
    except RuntimeError:
        return True
    return False


POOLING_GRADIENTS = Rule(
    "pooling-gradients",
    "hazard",
    "Pooling's backward pass gets contiguous tensors when its input is channels_last and its gradient is not.",
    "Call `.contiguous()` before the layer, or upgrade to torch 2.16.",
    "made the input and the gradient contiguous first",
    "Wrong gradients, silently, or an abort: the gradient is read as channels_last like the input, but is not.",
)


@fix(
    POOLING_GRADIENTS,
    when=until("2.16"),
    issue=175190,
    verified="upstream",
    reproducer="""
    images, weights = torch.randn(4, 3, 8, 8), torch.randn(4, 3, 4, 4)
    def gradient(device):
        x = images.to(device).contiguous(memory_format=torch.channels_last).requires_grad_()
        return torch.autograd.grad(F.avg_pool2d(x, 2), x, weights.to(device))[0].cpu()
    assert torch.allclose(gradient('mps'), gradient('cpu'), atol=1e-4)
    """,
)
def install_pooling(patches: Patches, log: Log) -> None:
    def backward(name: str, native: Function, gradient: Tensor, input: Tensor, *args: Any) -> Any:
        if not _is_channels_last(input) or gradient.is_contiguous(memory_format=torch.channels_last):
            return native(gradient, input, *args)
        log.record(POOLING_GRADIENTS, f"aten::{name}")
        return native(gradient.contiguous(), input.contiguous(), *args).contiguous(memory_format=torch.channels_last)

    guard_alike(patches, ("avg_pool2d_backward", "_adaptive_avg_pool2d_backward"), backward)
    if not _release.MPS_MAX_POOL_READS_STRIDES and _torch.has_kernel("aten::max_pool2d_backward", "MPS"):
        guard_alike(patches, ["max_pool2d_backward"], backward)


CHANNELS_LAST_SLICES = Rule(
    "channels-last-slices",
    "hazard",
    "A slice of a channels_last tensor is copied before convolution, BatchNorm or average pooling.",
    "Call `.contiguous()` on the slice, or upgrade to torch 2.12.",
    "copied the slice first",
    "Wrong values, silently: the kernel reads the slice as if it were a whole tensor.",
)


@fix(
    CHANNELS_LAST_SLICES,
    when=until("2.12"),
    issue=180984,
    verified="upstream",
    reproducer="""
    images, weight = torch.randn(2, 4, 3, 3).contiguous(memory_format=torch.channels_last), torch.randn(2, 2, 1, 1)
    on_mps = F.conv2d(images.to('mps')[:, :2], weight.to('mps'))
    assert torch.allclose(on_mps.cpu(), F.conv2d(images[:, :2], weight), atol=1e-3)
    """,
)
def install_slices(patches: Patches, log: Log) -> None:
    def whole(name: str, input: Tensor) -> Tensor:
        if not _looks_channels_last(input):
            return input
        # BatchNorm and pooling also ignore where the slice starts.
        is_displaced = input.storage_offset() and not name.startswith("convolution")
        if not is_displaced and input.is_contiguous(memory_format=torch.channels_last):
            return input
        log.record(CHANNELS_LAST_SLICES, f"aten::{name}")
        return input.clone(memory_format=torch.channels_last)

    def forward(name: str, native: Function, input: Tensor, *args: Any) -> Any:
        return native(whole(name, input), *args)

    def backward(name: str, native: Function, gradient: Tensor, input: Tensor, *args: Any) -> Any:
        return native(gradient, whole(name, input), *args)

    guard_alike(patches, ("convolution", "native_batch_norm", "avg_pool2d", "_adaptive_avg_pool2d"), forward)
    guard_alike(patches, ["convolution_backward"], backward)
