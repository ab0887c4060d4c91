"""Inputs that `layer_norm` mishandles on MPS: strided ones, and 16-bit ones."""

from __future__ import annotations

from typing import Any

import torch

from torchferry import _torch
from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Function, wrap_function
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix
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
