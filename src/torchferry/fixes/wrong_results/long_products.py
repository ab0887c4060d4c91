"""Sums long matrix products in pieces. On the M1 and M2, Apple's reads past its operands beyond 32,768 terms.

What lies there is added to the result, so the fault comes and goes with the allocator's state. A weight's gradient
sums over the batch's tokens, and the gradient into a language model's last layer over its vocabulary.
"""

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
from torchferry.fixes.kernel_guards import guard_alike, guard_kernels, until
from torchferry.fixes.wrong_results.linear_layers import guard_linear_backward

_PIECE = 2**14
_PROBLEM = "On M1 and M2 chips, wrong values or gradients at times, silently: a sum of over 32,768 terms reads too far."

LONG_PRODUCTS = Rule(
    "long-products",
    "hazard",
    "On M1 and M2 chips, `mm` and `linear`, forward and backward, sum over more than 32,768 terms in pieces.",
    "Upgrade to torch 2.14.",
    "summed the product in pieces",
    _PROBLEM,
)


@fix(
    LONG_PRODUCTS,
    when=until("2.14"),
    issue=177116,
    verified="upstream",
    reproducer="""
    ones = torch.ones(64, 40_001, device='mps').flatten()[: 32 * 40_001]  # more ones follow it in memory
    assert (ones.view(40_001, 32).t() @ ones.view(40_001, 32)).eq(40_001).all()
    """,
)
def install_products(patches: Patches, log: Log) -> None:
    def linear(native: Function, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        may_be_long = weight.dim() == 2 and _is_long(input.shape[:-1].numel(), *weight.shape[::-1])
        if not (may_be_long and _is_long_product(rows := input.flatten(0, -2), weight.t())):
            return native(input, weight, bias)
        log.record(LONG_PRODUCTS, "aten::linear")
        product = _in_pieces(rows, weight.t()).unflatten(0, input.shape[:-1])
        return (product if bias is None else product + bias).to(input.dtype)

    def linear_backward(native: Function, input: Tensor, gradient: Tensor, weight: Tensor, wanted: list[bool]) -> Any:
        if weight.dim() != 2 or not input.is_floating_point():
            return native(input, gradient, weight, wanted)
        rows, (outputs, inputs) = input.shape[:-1].numel(), weight.shape
        for_input = wanted[0] and _is_long(rows, outputs, inputs)
        for_weight = wanted[1] and _is_long(outputs, rows, inputs)
        if not (for_input or for_weight):
            return native(input, gradient, weight, wanted)
        log.record(LONG_PRODUCTS, "aten::linear_backward")
        gradient = gradient.reshape(rows, outputs)
        return (
            _in_pieces(gradient, weight).to(gradient.dtype).view(input.shape) if wanted[0] else None,
            _in_pieces(gradient.t(), input.reshape(rows, inputs)).to(gradient.dtype) if wanted[1] else None,
            gradient.sum(0).to(gradient.dtype) if wanted[2] else None,
        )

    if this_mac.may_be_m1_or_m2(log):
        guard_kernels(patches, {"linear": linear})
        guard_linear_backward(patches, linear_backward)
        _guard_products(patches, log, LONG_PRODUCTS, "mm", "addmm")


LONG_BATCHED_PRODUCTS = Rule(
    "long-batched-products",
    "hazard",
    "On M1 and M2 chips, `bmm`, and so batched `matmul` and `einsum`, sums over more than 32,768 terms in pieces.",
    "Split the summed axis into pieces of at most 32,768, and add up their products.",
    "summed the product in pieces",
    _PROBLEM,
)


@fix(
    LONG_BATCHED_PRODUCTS,
    when=until(None),
    issue=195163,
    verified="upstream",
    reproducer="""
    ones = torch.ones(96, 40_001, device='mps').flatten()[: 64 * 40_001]  # more ones follow it in memory
    assert (ones.view(2, 40_001, 32).mT @ ones.view(2, 40_001, 32)).eq(40_001).all()
    """,
)
def install_batched_products(patches: Patches, log: Log) -> None:
    if this_mac.may_be_m1_or_m2(log):
        _guard_products(patches, log, LONG_BATCHED_PRODUCTS, "bmm", "baddbmm")


def _guard_products(patches: Patches, log: Log, rule: Rule, *names: str) -> None:
    def multiply(name: str, native: Function, *tensors: Tensor, **options: Any) -> Any:
        *added, left, right = tensors
        if left.dim() != (3 if "bmm" in name else 2) or not _is_long_product(left, right):
            return native(*tensors, **options)
        log.record(rule, f"aten::{name}")
        result = _in_pieces(left, right).mul_(options.get("alpha", 1))
        if added and options.get("beta", 1):  # a beta of 0 also drops NaNs
            result.add_(added[0], alpha=options.get("beta", 1))
        return options["out"].resize_(result.shape).copy_(result) if "out" in options else result.to(left.dtype)

    # Inductor calls the overloads that take `out`.
    guard_alike(patches, [name + overload for name in names for overload in ("", ".out")], multiply)


def _is_long(rows: int, terms: int, columns: int) -> bool:
    """Return whether a product is at risk. Narrow results take another kernel, and 32,768 terms fill the last tile."""
    return terms >= 32_767 and terms != 32_768 and min(rows, columns) >= 16


def _is_long_product(left: Tensor, right: Tensor) -> bool:
    """Return whether a product is at risk and valid. An invalid one is left to the kernel, which raises the error."""
    return (
        left.dim() == right.dim()
        and _is_long(left.shape[-2], left.shape[-1], right.shape[-1])
        and (*left.shape[:-2], left.shape[-1]) == right.shape[:-1]
        and left.is_floating_point()
        and (left.dtype, left.device) == (right.dtype, right.device)
    )


def _in_pieces(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`, summed piece by piece in float32, so that 16-bit partial sums are not rounded."""
    total = left.new_zeros((*left.shape[:-1], right.shape[-1]), dtype=torch.float32)
    with _torch.C._DisableAutocast():
        for of_left, of_right in zip(left.split(_PIECE, -1), right.split(_PIECE, -2), strict=True):
            total += of_left.contiguous().float() @ of_right.contiguous().float()
    return total
