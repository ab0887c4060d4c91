"""Rotary position embeddings."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turn each pair of features (a, b) into (-b, a)."""
    axis = -1 if interleaved else -2
    a, b = x.unflatten(-1, (x.shape[-1] // 2, 2) if interleaved else (2, x.shape[-1] // 2)).unbind(axis)
    return torch.stack((-b, a), axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotate x by `cos` and `sin`, which have a row for each token. Features beyond twice their width are kept."""
    turned, rest = x.split([2 * cos.shape[-1], x.shape[-1] - 2 * cos.shape[-1]], dim=-1)
    cos, sin = (torch.stack((t, t), -1 if interleaved else -2).flatten(-2).unsqueeze(-2) for t in (cos, sin))
    return torch.cat((turned * cos + rotate_half(turned, interleaved) * sin, rest), dim=-1)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Return x rotated as the kernel does it: in float32, and with no gradient for the angles."""
    return apply_rotary_emb_torch(x.float(), cos.detach().float(), sin.detach().float(), interleaved).to(x.dtype)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,  # it only sizes the CUDA launch
) -> Tensor:
    if cu_seqlens is None:
        positions = torch.arange(x.shape[1], device=x.device)
        offsets = seqlen_offsets[:, None] if isinstance(seqlen_offsets, Tensor) else seqlen_offsets
    else:
        tokens = torch.arange(len(x), device=x.device)
        sequence = torch.bucketize(tokens, cu_seqlens[1:-1].long(), right=True)
        positions = torch.where(tokens < cu_seqlens[-1], tokens - cu_seqlens[sequence], torch.zeros_like(tokens))
        offsets = seqlen_offsets[sequence] if isinstance(seqlen_offsets, Tensor) else seqlen_offsets
    out = rotated(x, cos[positions + offsets], sin[positions + offsets], interleaved)
    return _also_into(x, out) if inplace else out


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Rotate x with no gradient, as the bare kernel does. Scripts call it from autograd functions of their own."""
    sin = -sin if conjugate else sin
    out = apply_rotary_emb(x.detach(), cos, sin, interleaved, False, seqlen_offsets, cu_seqlens, max_seqlen)
    if inplace:
        _also_into(x, out)
    return x if inplace else out


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    if qkv.dim() == 4 and num_heads_q is None:
        raise ValueError("a qkv with all of its heads on one axis needs num_heads_q")
    heads = qkv.flatten(2, -2)
    own = qkv.shape[3] if qkv.dim() == 5 else num_heads_q or 0
    q, k, v = heads.split([own, (heads.shape[2] - own) // 2, (heads.shape[2] - own) // 2], dim=2)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = apply_rotary_emb(q, cos, sin, interleaved, seqlen_offsets=seqlen_offsets)
    k = apply_rotary_emb(k, cos_k, sin_k, interleaved, seqlen_offsets=seqlen_offsets)
    return _also_into(qkv, torch.cat((q, k, v), dim=2).view(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    k, v = kv.unbind(2)
    return _also_into(kv, torch.stack((apply_rotary_emb(k, cos, sin, interleaved, False, seqlen_offsets), v), dim=2))


def _also_into(x: Tensor, out: Tensor) -> Tensor:
    """Copy `out` into x behind autograd's back, as the kernel does, so x may be a leaf or a view. Return `out`."""
    x.data.copy_(out.detach())
    return out


class RotaryEmbedding(torch.nn.Module):
    """The rotary layer. Scripts subclass it and read its cached tables, so the private names are the real ones."""

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
        *,
        pos_idx_in_fp32: bool = True,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.pos_idx_in_fp32 = pos_idx_in_fp32
        even = torch.arange(0, dim, 2, device=device, dtype=torch.float32)
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", None if scale_base is None else (even / dim + 0.4) / 1.4, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return self.base ** (torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / -self.dim)

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        table = self._cos_cached
        is_usable = table is not None and (table.device, table.dtype) == (device, dtype)
        if is_usable and seqlen <= self._seq_len_cached and not (self.training and table.is_inference()):
            return
        is_rounded = self.pos_idx_in_fp32 and self.inv_freq.dtype != torch.float32  # by the model's `.half()`
        frequencies = self._compute_inv_freq(device) if is_rounded else self.inv_freq
        angles = torch.arange(seqlen, device=device, dtype=frequencies.dtype)[:, None] * frequencies
        decay: Any = 1.0
        if self.scale is not None and self.scale_base:  # xPos
            centred = torch.arange(seqlen, device=device, dtype=self.scale.dtype) - seqlen // 2
            decay = self.scale ** (centred / self.scale_base)[:, None]
            self._cos_k_cached, self._sin_k_cached = (angles.cos() / decay).to(dtype), (angles.sin() / decay).to(dtype)
        self._cos_cached, self._sin_cached = (angles.cos() * decay).to(dtype), (angles.sin() * decay).to(dtype)
        self._seq_len_cached = seqlen

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        elif isinstance(seqlen_offset, int):
            self._update_cos_sin_cache(qkv.shape[1] + seqlen_offset, qkv.device, qkv.dtype)
        for_q = self._cos_cached, self._sin_cached
        for_k = for_q if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *for_q, *for_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *for_q, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *for_k, self.interleaved, seqlen_offset)
