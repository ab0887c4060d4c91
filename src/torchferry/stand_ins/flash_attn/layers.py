"""The small layers around the attention functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchferry.stand_ins.definition import refuse_arguments
from torchferry.stand_ins.flash_attn import functions, padding


def swiglu(x: Tensor, y: Tensor) -> Tensor:
    return (F.silu(x.float()) * y.float()).to(x.dtype)


class FusedDense(torch.nn.Linear):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        return_residual: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.return_residual = return_residual

    def forward(self, x: Tensor, process_group: Any = None) -> Any:
        refuse_arguments("FusedDense", process_group=process_group is not None)
        return (super().forward(x), x) if self.return_residual else super().forward(x)


class _Attention(torch.nn.Module):
    alibi_slopes: Tensor | None

    def __init__(self, causal: bool, scale: float | None, dropout: float, window: Any, slopes: Tensor | None) -> None:
        super().__init__()
        self.causal, self.softmax_scale, self.window_size = causal, scale, window
        self.drop = torch.nn.Dropout(dropout)
        self.register_buffer("alibi_slopes", slopes, persistent=False)

    def _options(self, causal: bool | None) -> dict[str, Any]:
        return {
            "dropout_p": self.drop.p if self.training else 0.0,
            "softmax_scale": self.softmax_scale,
            "causal": self.causal if causal is None else causal,
            "window_size": self.window_size,
            "alibi_slopes": None if self.alibi_slopes is None else self.alibi_slopes.float(),
        }


class FlashSelfAttention(_Attention):
    def __init__(
        self,
        causal: bool = False,
        softmax_scale: float | None = None,
        attention_dropout: float = 0.0,
        window_size: Sequence[int] = (-1, -1),
        alibi_slopes: Tensor | None = None,
        deterministic: bool = False,
    ) -> None:
        super().__init__(causal, softmax_scale, attention_dropout, window_size, alibi_slopes)

    def forward(self, qkv: Tensor, causal: bool | None = None, cu_seqlens: Any = None, max_seqlen: Any = None) -> Any:
        if cu_seqlens is None:
            return functions.flash_attn_qkvpacked_func(qkv, **self._options(causal))
        return functions.flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, max_seqlen, **self._options(causal))


class FlashCrossAttention(_Attention):
    def __init__(
        self,
        causal: bool = False,
        softmax_scale: float | None = None,
        attention_dropout: float = 0.0,
        alibi_slopes: Tensor | None = None,
        window_size: Sequence[int] = (-1, -1),
        deterministic: bool = False,
    ) -> None:
        super().__init__(causal, softmax_scale, attention_dropout, window_size, alibi_slopes)

    def forward(
        self,
        q: Tensor,
        kv: Tensor,
        causal: bool | None = None,
        cu_seqlens: Any = None,
        max_seqlen: Any = None,
        cu_seqlens_k: Any = None,
        max_seqlen_k: Any = None,
    ) -> Any:
        if cu_seqlens is None:
            return functions.flash_attn_kvpacked_func(q, kv, **self._options(causal))
        bounds = cu_seqlens, cu_seqlens_k, max_seqlen, max_seqlen_k
        return functions.flash_attn_varlen_kvpacked_func(q, kv, *bounds, **self._options(causal))


class FlashAttention(torch.nn.Module):
    """Version 1's layer."""

    def __init__(self, softmax_scale: float | None = None, attention_dropout: float = 0.0) -> None:
        super().__init__()
        self.softmax_scale, self.dropout_p = softmax_scale, attention_dropout

    def forward(
        self,
        qkv: Tensor,
        key_padding_mask: Tensor | None = None,
        causal: bool = False,
        cu_seqlens: Tensor | None = None,
        max_s: Any = None,
        need_weights: bool = False,
    ) -> tuple[Tensor, None]:
        refuse_arguments("FlashAttention", need_weights=need_weights)
        options = self.dropout_p if self.training else 0.0, self.softmax_scale, causal
        if cu_seqlens is not None:
            return functions.flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, max_s, *options), None
        if key_padding_mask is None:
            return functions.flash_attn_qkvpacked_func(qkv, *options), None
        tokens, indices, starts, longest, *_ = padding.unpad_input(qkv, key_padding_mask)
        out = functions.flash_attn_varlen_qkvpacked_func(tokens, starts, longest, *options)
        return padding.pad_input(out, indices, qkv.shape[0], qkv.shape[1]), None
