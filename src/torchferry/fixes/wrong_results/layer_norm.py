"""Inputs that `layer_norm` mishandles on MPS: strided ones, 16-bit ones, and nearly constant ones."""

from __future__ import annotations

import math
from typing import Any

import torch

from torchferry import _torch
from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Function, wrap_function
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix
from torchferry.fixes.kernel_guards import guard_kernels, until
from torchferry.fixes.on_cpu import is_on_mps

STRIDED_LAYER_NORM = Rule(
    "strided-layer-norm",
    "hazard",
    "`layer_norm` gets contiguous input.",
    "Call `.contiguous()` first.",
    "made the input contiguous first",
    "RuntimeError: view size is not compatible with input tensor's size and stride",
)


@fix(
    STRIDED_LAYER_NORM,
    when=When("mps", torch=Releases("1.12", before="1.13")),
    issue=80800,
    verified="upstream",
    reproducer="F.layer_norm(torch.rand(2, 4, 3, device='mps').transpose(1, 2), (4,))",
)
def install_strided_layer_norm(patches: Patches, log: Log) -> None:
    def make(original: Function) -> Function:
        def layer_norm(input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if is_on_mps(input) and not input.is_contiguous():
                log.record(STRIDED_LAYER_NORM, "layer_norm")
                input = input.contiguous()
            return original(input, *args, **kwargs)

        return layer_norm

    wrap_function(patches, torch, "layer_norm", make)


HALF_LAYER_NORM = Rule(
    "half-layer-norm",
    "hazard",
    "`layer_norm` of float16 input, which aborts, is computed in float32.",
    "Give the input and the weights one type.",
    "computed in float32",
    "The process aborts on 16-bit input.",
)


@fix(
    HALF_LAYER_NORM,
    when=When("mps", torch=Releases("1.13", before="2.1")),
    issue=96113,
    verified="upstream",
    reproducer="torch.nn.LayerNorm(8).to('mps')(torch.rand(2, 8, device='mps').half())",
)
def install_half_layer_norm(patches: Patches, log: Log) -> None:
    _layer_norm_in_float32(patches, log, HALF_LAYER_NORM, only_mixed=False)


MIXED_LAYER_NORM = Rule(
    "mixed-layer-norm",
    "hazard",
    "`layer_norm` of 16-bit input with float32 weights, which is silently wrong, is computed in float32.",
    "Give the input and the weights one type.",
    "computed in float32",
    "Wrong values, silently, for 16-bit input with float32 weights; the backward pass aborts.",
)


@fix(
    MIXED_LAYER_NORM,
    when=When("mps", torch=Releases("2.1", before="2.14")),
    issue=190054,
    verified="upstream",
    reproducer="""
    x, weight = torch.randn(4, 8).half(), torch.randn(8)
    on_mps = F.layer_norm(x.to('mps'), (8,), weight.to('mps'))
    assert torch.allclose(on_mps.cpu().float(), F.layer_norm(x.float(), (8,), weight), atol=0.05)
    """,
)
def install_mixed_layer_norm(patches: Patches, log: Log) -> None:
    _layer_norm_in_float32(patches, log, MIXED_LAYER_NORM, only_mixed=True)


def _layer_norm_in_float32(patches: Patches, log: Log, rule: Rule, only_mixed: bool) -> None:
    def make(original: Function) -> Function:
        def layer_norm(
            input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, *args: Any, **kwargs: Any
        ) -> Any:
            is_at_risk = input.dtype in (torch.float16, torch.bfloat16) and is_on_mps(input)
            if is_at_risk and only_mixed:  # autocast already runs it in float32
                is_mixed = any(tensor is not None and tensor.dtype is torch.float32 for tensor in (weight, bias))
                is_at_risk = is_mixed and not _torch.autocast_type("mps")
            if not is_at_risk:
                return original(input, normalized_shape, weight, bias, *args, **kwargs)
            log.record(rule, "layer_norm")
            weight, bias = (None if tensor is None else tensor.float() for tensor in (weight, bias))
            return original(input.float(), normalized_shape, weight, bias, *args, **kwargs).to(input.dtype)

        return layer_norm

    wrap_function(patches, torch, "layer_norm", make)


SMALL_VARIANCE = Rule(
    "small-variance",
    "hazard",
    "`layer_norm`, whose kernel takes a variance under 1e-6 for 0, gets its input scaled up.",
    "Normalise with `torch.var_mean`, or upgrade to torch 2.14.",
    "scaled the input up",
    "Values that are too large, silently, in rows whose variance is under 1e-6.",
)
_LEAST_VARIANCE, _LEAST_EPS = 1e-6, 1e-14  # a larger factor could make squares overflow


@fix(
    SMALL_VARIANCE,
    when=until("2.14"),
    issue=190491,
    verified="upstream",
    reproducer="""
    x = torch.tensor([[-9e-4, -9e-4, 9e-4, 9e-4]])
    assert torch.allclose(F.layer_norm(x.to('mps'), (4,), eps=1e-12).cpu(), x.sign(), atol=0.01)
    """,
)
def install_small_variance(patches: Patches, log: Log) -> None:
    def is_worth_telling(inverse_deviation: torch.Tensor, eps: float) -> bool:
        if not log.is_checking:  # reading a value would wait for the GPU
            return eps < _LEAST_VARIANCE
        variance = inverse_deviation.float() ** -2 - eps
        return variance.masked_fill(variance <= eps / 20, 1).amin().item() < _LEAST_VARIANCE

    def layer_norm(native: Function, input: torch.Tensor, shape: Any, weight: Any, bias: Any, eps: float) -> Any:
        if not (input.is_floating_point() and input.numel()):
            return native(input, shape, weight, bias, eps)
        # What is then taken for 0 is a millionth of eps. A power of two changes no bit of any other row's result.
        factor = 2.0 ** math.ceil(-math.log2(min(max(eps, _LEAST_EPS), 1)) / 2)
        wide, *others = (t.float() if t is not None and t.dtype is torch.float16 else t for t in (input, weight, bias))
        out, mean, inverse_deviation = native(wide * factor, shape, *others, eps * factor**2)
        statistics = mean.div_(factor), inverse_deviation.mul_(factor)
        if is_worth_telling(inverse_deviation, eps):
            log.record(SMALL_VARIANCE, "aten::native_layer_norm")
        dtype = mean.dtype if wide is input else (input if weight is None else weight).dtype
        return out.to(input.dtype), *(each.to(dtype) for each in statistics)

    guard_kernels(patches, {"native_layer_norm": layer_norm})
