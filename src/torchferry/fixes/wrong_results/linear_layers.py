"""Shapes and strides for which `linear` is silently wrong, although the same product of plain matrices is right."""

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
from torchferry.fixes.kernel_guards import Guard, guard_kernels, until


def guard_linear_backward(patches: Patches, guard: Guard) -> None:
    """Guard `linear_backward` for plain tensors, which leaves out traced ones."""
    # Above autograd, since the kernel may be written in Python, and torch can confuse two such for one key.

    def unless_traced(native: Function, input: Tensor, gradient: Tensor, *args: Any) -> Any:
        is_plain = type(input) in _torch.PLAIN_TENSORS and type(gradient) in _torch.PLAIN_TENSORS
        return guard(native, input, gradient, *args) if is_plain else native(input, gradient, *args)

    guard_kernels(patches, {"linear_backward": unless_traced}, "AutogradMPS")


LINEAR_BATCHES = Rule(
    "linear-batches",
    "hazard",
    "From macOS 15, `linear` with a bias takes a batch of over 65,536 matrices as one matrix.",
    "Reshape the input to two dimensions, or upgrade to torch 2.14.",
    "flattened the input to two dimensions",
    "Wrong rows, silently, from macOS 15: the batch index wraps around after 65,536.",
)


@fix(
    LINEAR_BATCHES,
    when=until("2.14"),
    issue=189495,
    verified="upstream",
    reproducer="""
    rows, layer = torch.randn(65_537, 1, 32), torch.nn.Linear(32, 64).requires_grad_(False)
    ends = layer(rows[::65_536])
    assert torch.allclose(layer.to('mps')(rows.to('mps').repeat(1, 17, 1))[::65_536].cpu(), ends, atol=0.05)
    """,
)
def install_batches(patches: Patches, log: Log) -> None:
    def linear(native: Function, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        if bias is None or input.dim() < 3 or max(input.shape[:-2]) <= 2**16 or not input.is_contiguous():
            return native(input, weight, bias)
        log.record(LINEAR_BATCHES, "aten::linear")
        return _as_matrix(native, input, weight).add_(bias)

    if this_mac.has_macos_15():
        guard_kernels(patches, {"linear": linear})


def _as_matrix(linear: Function, input: Tensor, weight: Tensor) -> Any:
    return linear(input.flatten(0, -2), weight).unflatten(0, input.shape[:-1])


HALF_LINEAR = Rule(
    "half-linear",
    "hazard",
    "On M5 chips, 16-bit `linear` takes its input as one matrix, forward and backward.",
    "Reshape the input to two dimensions, or upgrade to torch 2.14.",
    "flattened the input to two dimensions",
    "On M5 chips, values or gradients that differ on every call, for some shapes of over two dimensions.",
)


@fix(
    HALF_LINEAR,
    when=until("2.14"),
    issue=181936,
    verified="upstream",
    reproducer="""
    weight, weights = torch.randn(1024, 1024).bfloat16(), torch.randn(2, 13, 1024).bfloat16()
    for _ in range(3):
        x = torch.ones_like(weights, device='mps', requires_grad=True)
        F.linear(x, weight.to('mps')).backward(weights.to('mps'))
        assert torch.allclose(x.grad.cpu().float(), weights.float() @ weight.float(), atol=4)
    """,
)
def install_half_linear(patches: Patches, log: Log) -> None:
    def is_at_risk(input: Tensor) -> bool:
        return input.dim() > 2 and input.dtype in (torch.float16, torch.bfloat16)

    def linear(native: Function, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        if bias is not None or not is_at_risk(input):
            return native(input, weight, bias)
        log.record(HALF_LINEAR, "aten::linear")
        return _as_matrix(native, input, weight)

    def backward(native: Function, input: Tensor, gradient: Tensor, weight: Tensor, wanted: list[bool]) -> Any:
        if not (wanted[0] and is_at_risk(input)):
            return native(input, gradient, weight, wanted)
        log.record(HALF_LINEAR, "aten::linear_backward")
        of_input, *others = native(input.flatten(0, -2), gradient.flatten(0, input.dim() - 2), weight, wanted)
        return of_input.reshape(input.shape), *others

    if (this_mac.chip() or 0) >= 5:
        guard_linear_backward(patches, backward)
        if not _release.MPS_LINEAR_IS_RIGHT_ON_M5:
            guard_kernels(patches, {"linear": linear})


EXPANDED_GRADIENTS = Rule(
    "expanded-gradients",
    "hazard",
    "From macOS 15, the gradient that `sum()` sends into a layer with one output is made contiguous.",
    "Write `y.backward(torch.ones_like(y))`, or upgrade to torch 2.14.",
    "made the gradient contiguous first",
    "On macOS 15 to 26.3, and 27, most rows of the gradient are silently zero.",
)


@fix(
    EXPANDED_GRADIENTS,
    when=until("2.14"),
    issue=180201,
    verified="upstream",
    reproducer="""
    weight = torch.randn(1, 33)
    for multiply in (F.linear, lambda x, weight: x @ weight.t()):
        x = torch.ones(3840, 33, device='mps', requires_grad=True)
        multiply(x, weight.to('mps')).sum().backward()
        assert torch.allclose(x.grad.cpu(), weight, atol=1e-3)
    """,
)
def install_expanded_gradients(patches: Patches, log: Log) -> None:
    def is_one_value_repeated(column: Tensor) -> bool:
        return column.dim() == 2 and column.shape[1] == 1 and len(column) > 16 and column.stride(0) == 0

    def backward(native: Function, input: Tensor, gradient: Tensor, weight: Tensor, wanted: list[bool]) -> Any:
        if wanted[0] and is_one_value_repeated(gradient):
            if input.nbytes > 2**14:  # through `linear`, the first 16 KiB are reported to be right
                log.record(EXPANDED_GRADIENTS, "aten::linear_backward")
            gradient = gradient.contiguous()
        return native(input, gradient, weight, wanted)

    def mm(native: Function, left: Tensor, right: Tensor) -> Any:
        if is_one_value_repeated(left):
            log.record(EXPANDED_GRADIENTS, "aten::mm")
            left = left.contiguous()
        return native(left, right)

    if this_mac.has_macos_15():
        guard_linear_backward(patches, backward)
        if not _release.MPS_MM_READS_STRIDES:
            guard_kernels(patches, {"mm": mm})
