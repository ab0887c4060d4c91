"""Avoids Apple's padding kernels where their 16-bit counts corrupt video frames and the gradients of long signals."""

from __future__ import annotations

import math
from collections.abc import Sequence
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

_WRAPS_AT = 2**16

LARGE_PADDING = Rule(
    "large-padding",
    "hazard",
    "Padding of 5-D tensors with 65,536 elements or more after the padded axis, which is silently wrong, is done"
    " another way.",
    "Pad with `torch.cat`, or upgrade to torch 2.15.",
    "padded without the faulty kernel",
    "Wrong values, silently: most of the input is lost when 65,536 elements or more follow the padded axis.",
)


@fix(
    LARGE_PADDING,
    when=until("2.15"),
    issue=194922,
    verified="upstream",
    reproducer="""
    clip = torch.randn(1, 1, 4, 256, 256)
    assert torch.equal(F.pad(clip.to('mps'), (0, 0, 0, 0, 2, 0)).cpu(), F.pad(clip, (0, 0, 0, 0, 2, 0)))
    """,
)
def install_large_padding(patches: Patches, log: Log) -> None:
    def constant(native: Function, input: Tensor, pad: list[int], value: Any = 0) -> Any:
        if not (_is_corrupted(input, pad) and _fits(input, pad)):
            return native(input, pad, value)
        # Cropping, as in the backward pass, takes the same kernel but is not confirmed to fail.
        log.record(LARGE_PADDING, "aten::constant_pad_nd", problem=None if max(pad) > 0 else "")
        return _pad_by_copying(input, pad, value)

    def in_four_dimensions(name: str, native: Function, *args: Any) -> Any:
        *tensors, pad = args  # the input comes last, after any gradient
        if not _is_corrupted(tensors[-1], pad):
            return native(*args)
        log.record(LARGE_PADDING, f"aten::{name}")
        return native(*(tensor.flatten(0, 1) for tensor in tensors), pad).unflatten(0, tensors[-1].shape[:2])

    names = [f"{mode}_pad3d{suffix}" for mode in ("reflection", "replication") for suffix in ("", "_backward")]
    guard_kernels(patches, {"constant_pad_nd": constant})
    guard_alike(patches, names, in_four_dimensions)


def _sides(pad: Sequence[int]) -> dict[int, tuple[int, int]]:
    """Return what is added before and after each padded axis, by the axis's negative index."""
    return {-1 - n: sides for n, sides in enumerate(zip(pad[::2], pad[1::2], strict=False)) if any(sides)}


def _padded_shape(input: Tensor, pad: Sequence[int]) -> list[int]:
    shape = list(input.shape)
    for axis, sides in _sides(pad).items():
        shape[axis] += sum(sides)
    return shape


def _is_corrupted(input: Tensor, pad: Sequence[int]) -> bool:
    # With more than three pairs, torch does not use Apple's kernel.
    if input.dim() < 5 or len(pad) > 6 or not _sides(pad) or not input.numel():
        return False
    shape = _padded_shape(input, pad)
    return math.prod(shape[min(min(_sides(pad)) + 1, -1) :]) >= _WRAPS_AT


def _fits(input: Tensor, pad: Sequence[int]) -> bool:
    """Return whether the padding is valid and leaves some of each axis. If not, the kernel raises torch's error."""
    return len(pad) % 2 == 0 and all(_kept(input, axis, *sides) > 0 for axis, sides in _sides(pad).items())


def _kept(input: Tensor, axis: int, before: int, after: int) -> int:
    """Return how much of an axis is left after negative padding."""
    return input.shape[axis] + min(before, 0) + min(after, 0)


def _pad_by_copying(input: Tensor, pad: Sequence[int], value: Any) -> Tensor:
    layout = _torch.TORCH._prims_common.suggest_memory_format(input)
    padded = torch.empty(_padded_shape(input, pad), dtype=input.dtype, device=input.device, memory_format=layout)
    inside = padded.fill_(value)
    for axis, (before, after) in _sides(pad).items():
        kept = _kept(input, axis, before, after)
        input, inside = input.narrow(axis, max(-before, 0), kept), inside.narrow(axis, max(before, 0), kept)
    inside.copy_(input)
    return padded


LONG_REFLECTION = Rule(
    "long-reflection",
    "hazard",
    "The gradient of reflecting a signal of over 65,536 samples, as `stft` does, is summed from slices.",
    "Pad with `torch.cat` and `flip`, give `stft` another `pad_mode`, or upgrade to torch 2.15.",
    "summed the gradient from slices",
    "Wrong gradients, silently, for a signal whose length is over 65,536 and no multiple of it.",
)


@fix(
    LONG_REFLECTION,
    when=until("2.15"),
    issue=196949,
    verified="upstream",
    reproducer="""
    weights = torch.randn(1, 1, 70_008)
    def gradient(device):
        signal = torch.ones(1, 1, 70_000, device=device, requires_grad=True)
        F.pad(signal, (4, 4), mode='reflect').backward(weights.to(device))
        return signal.grad.cpu()
    assert torch.allclose(gradient('mps'), gradient('cpu'), atol=1e-4)
    """,
)
def install_long_reflection(patches: Patches, log: Log) -> None:
    def backward(native: Function, gradient: Tensor, input: Tensor, pad: list[int]) -> Any:
        length = input.shape[-1]
        if length <= _WRAPS_AT or length % _WRAPS_AT == 0 or min(pad) < 0:
            return native(gradient, input, pad)
        log.record(LONG_REFLECTION, "aten::reflection_pad1d_backward")
        before, middle, after = gradient.split([pad[0], length, pad[1]], -1)
        summed = middle.clone(memory_format=torch.contiguous_format)
        summed.narrow(-1, 1, pad[0]).add_(before.flip(-1))
        summed.narrow(-1, length - 1 - pad[1], pad[1]).add_(after.flip(-1))
        return summed

    guard_kernels(patches, {"reflection_pad1d_backward": backward})
