"""Attention whose scores do not fit in one Metal buffer. CUDA's fused kernels never hold them all."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Function, wrap_function
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.definition import fix
from torchferry.fixes.on_cpu import is_on_mps

_MOST_BYTES = 2**28  # of one block's scores; its backward pass holds several tensors of that size

LONG_ATTENTION = Rule(
    "long-attention",
    "limit",
    "Attention whose scores exceed Metal's largest buffer takes a block of queries at a time.",
    "Attend to a block of queries at a time, or use a smaller batch or a shorter sequence.",
    "took a block of queries at a time",
)


@fix(
    LONG_ATTENTION,
    when=When("mps", torch=Releases("2.5", before="2.16")),
    issue=149261,
    verified="simulator",
    reproducer="""
    query = torch.ones(1, 1, 2**12, 1, device='mps', requires_grad=True)
    key = torch.ones(1, 1, 1, 1, device='mps').expand(1, 1, 2**25, 1)
    assert F.scaled_dot_product_attention(query, key, key, is_causal=True).mean().round() == 1
    """,
)
def install(patches: Patches, log: Log) -> None:
    def make(original: Function) -> Function:
        def attention(query: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                return original(query, *args, **kwargs)
            except RuntimeError as refusal:
                if "Invalid buffer size" not in str(refusal) or not is_on_mps(query):
                    raise
                problem = f"RuntimeError: {refusal}"
            log.record(LONG_ATTENTION, "aten::scaled_dot_product_attention", problem=problem)
            return _in_blocks(original, query, *args, **kwargs)

        return attention

    wrap_function(patches, torch.nn.functional, "scaled_dot_product_attention", make)


def _in_blocks(
    attend: Function,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    from torch.utils.checkpoint import checkpoint

    length = query.shape[-2]
    if attn_mask is not None:
        attn_mask = attn_mask.expand(*attn_mask.shape[:-2], length, key.shape[-2])
    if is_causal:
        key, value = key[..., :length, :], value[..., :length, :]  # no query sees the others
    budget = min(_MOST_BYTES, torch.mps.recommended_max_memory() // 16)
    rows = max(budget // (4 * query.shape[:-2].numel() * key.shape[-2]), 1)

    def block(queries: Tensor, start: int) -> Tensor:
        mask, stop = attn_mask, start + queries.shape[-2]
        if mask is not None:
            mask = mask[..., start:stop, : key.shape[-2]]
        if is_causal:
            seen = torch.ones(stop - start, key.shape[-2], dtype=torch.bool, device=query.device).tril_(start)
            mask = seen if mask is None else mask.masked_fill(~seen, False if mask.dtype is torch.bool else -torch.inf)
        return attend(queries, key, value, mask, dropout_p, **options)

    # Each block's scores are computed again for the backward pass, since keeping them would fill the memory.
    outputs = [
        checkpoint(_with_one_draw(block), queries, number * rows, use_reentrant=False, preserve_rng_state=False)
        for number, queries in enumerate(query.split(rows, -2))
    ]
    return torch.cat(outputs, -2)


def _with_one_draw(function: Function) -> Function:
    """Wrap a function so that later calls repeat the first one's dropout. torch's checkpoint does not, on MPS."""
    states: list[Tensor] = []

    def call(*args: Any) -> Any:
        states.append(now := torch.mps.get_rng_state())
        if len(states) == 1:
            return function(*args)
        torch.mps.set_rng_state(states[0])
        try:
            return function(*args)
        finally:
            torch.mps.set_rng_state(now)

    return call
