"""FlashAttention 2's plain, packed and variable-length functions, and version 1's names for the last.

`deterministic` needs no handling here, since it only chooses between CUDA kernels.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchferry.stand_ins.attention import dense, opaque, packed
from torchferry.stand_ins.attention.dense import Band, Options
from torchferry.stand_ins.definition import refuse_arguments


def options_of(
    dropout_p: float, scale: Any, causal: bool, window: Sequence[int], softcap: float, slopes: Tensor | None
) -> Options:
    band = Band(int(window[0]), 0 if causal else int(window[1]))
    return Options(band, None if scale is None else float(scale), dropout_p, max(softcap, 0.0), slopes)


def check_log_sum_exp(argument: str, options: Options) -> None:
    """Refuse the log-sum-exp with dropout, whose real mask follows tiles, or causal ALiBi, which offsets the sums."""
    is_offset = options.slopes is not None and options.band.left < 0 and options.band.right == 0
    refuse_arguments(
        "flash_attn", **{f"{argument} with dropout": options.dropout, f"{argument} with causal ALiBi": is_offset}
    )


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = options_of(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    if not return_attn_probs:
        return dense.attend(q, k, v, options)
    check_log_sum_exp("return_attn_probs", options)
    return dense.attend(q, k, v, options), dense.log_sum_exp(q, k, options, math.inf), q.new_empty(0)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    refuse_arguments("flash_attn_varlen_func", block_table=block_table is not None)
    options = options_of(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    if return_attn_probs:
        check_log_sum_exp("return_attn_probs", options)
    out = opaque.attend(q, k, v, [cu_seqlens_q, None, cu_seqlens_k, None], max_seqlen_q, options)
    if not return_attn_probs:
        return out
    spans = opaque.spans_in(cu_seqlens_q), opaque.spans_in(cu_seqlens_k)
    return out, packed.log_sum_exp(q, k, *spans, options, math.inf), q.new_empty(0)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


def flash_attn_unpadded_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None = None,
    causal: bool = False,
    return_attn_probs: bool = False,
    deterministic: bool = False,
) -> Tensor:
    """Attend to packed sequences as version 1 did, with the causal mask aligned top left."""
    refuse_arguments("flash_attn_unpadded_func", return_attn_probs=return_attn_probs)
    options = Options(Band(right=0 if causal else -1, from_top_left=True), softmax_scale, dropout_p)
    return opaque.attend(q, k, v, [cu_seqlens_q, None, cu_seqlens_k, None], max_seqlen_q, options)


def flash_attn_unpadded_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Tensor:
    q, k, v = qkv.unbind(1)
    return flash_attn_unpadded_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def flash_attn_unpadded_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    k, v = kv.unbind(1)
    return flash_attn_unpadded_func(q, k, v, *args, **kwargs)
