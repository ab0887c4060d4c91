"""Faults of the attention kernels that MPS uses when no gradient is needed, as in evaluation and generation."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Function, wrap_function
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix
from torchferry.fixes.on_cpu import is_on_mps, needs_gradient

_OPERATOR = "aten::scaled_dot_product_attention"

CAUSAL_ATTENTION = Rule(
    "causal-attention",
    "hazard",
    "16-bit causal attention with no gradient, which can see later tokens, gets an explicit mask.",
    "Pass the causal mask as `attn_mask`, or upgrade to torch 2.13.",
    "passed the causal mask explicitly",
    "Wrong values, silently, as seen on M5 chips: a token attends to up to three later ones.",
)


@fix(
    CAUSAL_ATTENTION,
    when=When("mps", torch=Releases("2.7", before="2.13")),
    issue=195910,
    verified="upstream",
    reproducer="""
    inputs = torch.randn(3, 1, 4, 64, 64).half()
    on_mps = F.scaled_dot_product_attention(*inputs.to('mps'), is_causal=True)
    on_cpu = F.scaled_dot_product_attention(*inputs.float(), is_causal=True)
    assert torch.allclose(on_mps.cpu().float(), on_cpu, atol=0.1)
    """,
)
def install_causal(patches: Patches, log: Log) -> None:
    def attend(original: Function, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
        if options.get("is_causal") and options.get("attn_mask") is None and _computes_in_16_bits(query):
            log.record(CAUSAL_ATTENTION, _OPERATOR)
            mask = query.new_ones((query.shape[-2], key.shape[-2]), dtype=torch.bool).tril()
            options.update(attn_mask=mask, is_causal=False)
        return original(query, key, value, **options)

    _wrap_fused_attention(patches, attend)


STRIDED_ATTENTION = Rule(
    "strided-attention",
    "hazard",
    "Attention of up to 8 queries with no gradient gets contiguous tensors.",
    "Call `.contiguous()` on the query, key and value, or upgrade to torch 2.12.",
    "made the tensors contiguous first",
    "Wrong values, silently, for every sample after the first: the batch's stride is ignored.",
)


@fix(
    STRIDED_ATTENTION,
    when=When("mps", torch=Releases("2.8", before="2.12")),
    issue=181133,
    verified="upstream",
    reproducer="""
    inputs = torch.randn(3, 84, 3, 3, 64)
    on_mps = F.scaled_dot_product_attention(*(tensor.to('mps').transpose(1, 2) for tensor in inputs))
    assert torch.allclose(on_mps.cpu(), F.scaled_dot_product_attention(*inputs.transpose(2, 3)), atol=0.01)
    """,
)
def install_strided(patches: Patches, log: Log) -> None:
    def is_misread(tensor: Tensor) -> bool:
        return tensor.dim() == 4 and len(tensor) > 1 and tensor.stride(0) != tensor.shape[1] * tensor.stride(1)

    def attend(original: Function, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
        if _takes_the_short_kernel(query, key, value, options) and any(map(is_misread, (query, key, value))):
            log.record(STRIDED_ATTENTION, _OPERATOR)
            query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        return original(query, key, value, **options)

    _wrap_fused_attention(patches, attend)


LONG_KEY_ATTENTION = Rule(
    "long-key-attention",
    "hazard",
    "16-bit attention of up to 8 queries to 1,024 keys or more, with no gradient, is computed in float32.",
    "Compute it in float32, or upgrade to torch 2.11.",
    "computed in float32",
    "Wrong values, silently: the kernel writes past the end of its buffers.",
)


@fix(
    LONG_KEY_ATTENTION,
    when=When("mps", torch=Releases("2.8", before="2.11")),
    issue=174861,
    verified="upstream",
    reproducer="""
    inputs = [torch.randn(1, *shape, 128).bfloat16() for shape in ((32, 1), (2, 1024), (2, 1024))]
    on_mps = F.scaled_dot_product_attention(*(tensor.to('mps') for tensor in inputs), enable_gqa=True)
    on_cpu = F.scaled_dot_product_attention(*(tensor.float() for tensor in inputs), enable_gqa=True)
    assert torch.allclose(on_mps.cpu().float(), on_cpu, atol=0.01)
    """,
)
def install_long(patches: Patches, log: Log) -> None:
    def attend(original: Function, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
        is_long = _takes_the_short_kernel(query, key, value, options) and key.shape[-2] >= 1024
        if not (is_long and _computes_in_16_bits(query)):
            return original(query, key, value, **options)
        log.record(LONG_KEY_ATTENTION, _OPERATOR)
        dtype = torch.get_autocast_dtype("mps") if torch.is_autocast_enabled("mps") else query.dtype
        with torch.autocast("mps", enabled=False):
            return original(query.float(), key.float(), value.float(), **options).to(dtype)

    _wrap_fused_attention(patches, attend)


def _computes_in_16_bits(query: Tensor) -> bool:
    return query.dtype in (torch.float16, torch.bfloat16) or torch.is_autocast_enabled("mps")


def _takes_the_short_kernel(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> bool:
    mask = options.get("attn_mask")
    return (
        query.shape[-2] <= min(8, key.shape[-2])
        and query.shape[-1] == value.shape[-1]
        and query.shape[-1] in (64, 96, 128)
        and not options.get("is_causal")
        and (mask is None or mask.dtype is torch.bool)
    )


def _wrap_fused_attention(patches: Patches, attend: Function) -> None:
    """Send attention on MPS that needs no gradient to `attend(rest_of_the_call, query, key, value, **options)`."""

    def attention(original: Function, query: Any, key: Any, value: Any, *args: Any, **options: Any) -> Any:
        tensors = query, key, value
        is_plain = is_on_mps(query) and not query.is_nested and query.dim() >= 3
        if not is_plain or needs_gradient(*tensors):
            return original(*tensors, *args, **options)
        options.update(zip(("attn_mask", "dropout_p", "is_causal"), args, strict=False))
        return attend(original, *tensors, **options)

    wrap_function(
        patches, torch.nn.functional, "scaled_dot_product_attention", lambda rest: functools.partial(attention, rest)
    )
