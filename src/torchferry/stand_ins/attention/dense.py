"""Attention over sequences of one length. It uses torch's fused kernel where that can, and else blocks of rows."""

from __future__ import annotations

import contextlib
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor

from torchferry import _release, _torch, devices

_SCORES_IN_A_BLOCK = 2**21
_FEWEST_ROWS = 32
# Up to here a call keeps its scores for the backward pass. Beyond, it computes them again.
_MOST_KEPT_SCORES = 2**16


class Band(NamedTuple):
    """The keys that a query sees: from `left` before its own position to `right` after it. -1 is no limit."""

    left: int = -1
    right: int = -1
    from_top_left: bool = False  # otherwise the last query is at the last key's position
    chunk: int = 0  # if set, it also sees only its own chunk of positions

    def shift(self, queries: int, keys: int) -> int:
        """Return the first query's position among the keys."""
        return 0 if self.from_top_left else keys - queries

    def allows(self, positions: Tensor, keys: Tensor) -> Tensor:
        ahead = keys - positions
        allowed = torch.ones_like(ahead, dtype=torch.bool)
        if self.left >= 0:
            allowed = allowed & (ahead >= -self.left)
        if self.right >= 0:
            allowed = allowed & (ahead <= self.right)
        if self.chunk:
            allowed = allowed & (keys - keys % self.chunk == positions - positions % self.chunk)
        return allowed


class Options(NamedTuple):
    band: Band = Band()
    scale: float | None = None
    dropout: float = 0.0
    softcap: float = 0.0
    slopes: Tensor | None = None  # ALiBi's, of shape (heads,) or (batch, heads)
    bias: Tensor | None = None  # of shape (batch, heads, queries, keys)


def attend(q: Tensor, k: Tensor, v: Tensor, options: Options, recompute: bool | None = None) -> Tensor:
    """Return the attention's output, in q's type whatever autocast says. A query that sees no key gives zeros."""
    _check_shapes(q, k, v, options)
    if recompute is None:
        recompute = kept_scores(q, k, v, options) > _MOST_KEPT_SCORES
    with without_autocast(q):
        dtype = q.dtype
        if not dtype == k.dtype == v.dtype:  # as when `--precision` replaced the type of some
            q, k, v = q.float(), k.float(), v.float()
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        out = _in_blocks(q, k, v, options, recompute).transpose(1, 2).contiguous()
        return out if out.dtype == dtype else out.to(dtype)


def log_sum_exp(q: Tensor, k: Tensor, options: Options, if_no_keys: float) -> Tensor:
    """Return the log-sum-exp of each query's scores, of shape (batch, heads, queries), with no gradient."""
    q, k = q.detach().transpose(1, 2), k.detach().transpose(1, 2)
    rows, shift = _rows_in_a_block(q, k), options.band.shift(q.shape[2], k.shape[2])
    with without_autocast(q):
        scores = (_scores(block, k, options, shift + n * rows) for n, block in enumerate(q.split(rows, dim=2)))
        sums = torch.cat([block.logsumexp(-1) for block in scores], dim=2)
    return sums.masked_fill(sums == -math.inf, if_no_keys)


def kept_scores(q: Tensor, k: Tensor, v: Tensor, options: Options) -> int:
    """Return how many scores or mask entries one call on all the rows would hold."""
    batch, queries, heads, width = q.shape
    keys = k.shape[1]
    is_fused = _release.HAS_CPU_FLASH_ATTENTION and q.device.type == "cpu" and width == v.shape[-1]
    is_fused = (is_fused and not options.dropout) or devices.pretended.has_fused_attention
    if not is_fused or options.softcap or options.slopes is not None or getattr(options.bias, "requires_grad", False):
        return batch * heads * queries * keys
    needs_mask = _causal_flag(options.band, queries, keys, options.band.shift(queries, keys)) is None
    return queries * keys if needs_mask else 0


def without_autocast(tensor: Tensor) -> Any:
    kind = tensor.device.type
    is_on = kind == "cpu" or _torch.autocast_type(kind)
    return torch.autocast(kind, enabled=False) if is_on else contextlib.nullcontext()


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, options: Options) -> None:
    of_q, of_k, of_v = q.shape, k.shape, v.shape
    fits = len(of_q) == len(of_k) == len(of_v) == 4 and of_k[:3] == of_v[:3]
    if not fits or of_q[0] != of_k[0] or of_q[3] != of_k[3]:
        shapes = ", ".join(str(tuple(shape)) for shape in (of_q, of_k, of_v))
        raise RuntimeError(f"query, key and value must fit (batch, length, heads, width), and have shapes {shapes}")
    if of_q[2] % of_k[2]:
        raise RuntimeError("Number of heads in key/value must divide number of heads in query")
    if not 0 <= options.dropout <= 1:
        raise ValueError(f"the dropout probability must be from 0 to 1, not {options.dropout}")


def _in_blocks(q: Tensor, k: Tensor, v: Tensor, options: Options, recompute: bool) -> Tensor:
    """Attend, in blocks of rows if `recompute`. From here on, tensors have the shape (batch, heads, length, width)."""
    band, queries, keys = options.band, q.shape[2], k.shape[2]
    shift = band.shift(queries, keys)
    # Rows that see no key are left out, since their softmax would be NaN.
    first = max(0, -shift) if band.chunk else max(0, -shift - band.right) if band.right >= 0 else 0
    end = min(queries, keys + band.left - shift) if band.left >= 0 else queries
    if keys == 0 or first >= end:
        return q.new_zeros((*q.shape[:3], v.shape[3])) + (q[:0].sum() + k[:0].sum() + v[:0].sum())  # zero gradients
    if not recompute and end - first == queries:
        return _block(q, k, v, options, shift)
    rows, blocks = _rows_in_a_block(q, k) if recompute else queries, []
    for number, block in enumerate(q[:, :, first:end].split(rows, dim=2)):
        top = first + number * rows
        bottom = top + block.shape[2]
        start = max(0, top + shift - band.left) if band.left >= 0 and not band.chunk else 0
        stop = min(keys, bottom + shift + band.right) if band.right >= 0 else keys
        own = options if options.bias is None else options._replace(bias=options.bias[..., top:bottom, start:stop])
        arguments = block, k[:, :, start:stop], v[:, :, start:stop], own, top + shift - start
        if recompute and torch.is_grad_enabled():
            blocks.append(torch.utils.checkpoint.checkpoint(_block, *arguments, use_reentrant=False))
        else:
            blocks.append(_block(*arguments))
    return F.pad(torch.cat(blocks, dim=2), (0, 0, first, queries - end))


def _rows_in_a_block(q: Tensor, k: Tensor) -> int:
    return max(_FEWEST_ROWS, _SCORES_IN_A_BLOCK // max(1, q.shape[0] * q.shape[1] * k.shape[2]))


def _block(q: Tensor, k: Tensor, v: Tensor, options: Options, shift: int) -> Tensor:
    if options.softcap or not _release.HAS_FUSED_ATTENTION or (options.bias is not None and options.bias.requires_grad):
        weights = F.dropout(_scores(q, k, options, shift).softmax(-1), options.dropout)
        return (weights @ _for_each_head(v, q).to(weights.dtype)).to(q.dtype)
    is_causal = _causal_flag(options.band, q.shape[2], k.shape[2], shift)
    is_plain = is_causal is not None and options.slopes is None and options.bias is None
    mask, dtype = None if is_plain else _added_to_scores(q, k, options, shift), q.dtype
    if options.slopes is not None or (options.bias is not None and options.bias.dtype != dtype):
        q, k, v = _widened(q), _widened(k), _widened(v)  # 16 bits would round the bias away
    groups = q.shape[1] != k.shape[1] and _release.HAS_GROUPED_CPU_ATTENTION and q.device.type == "cpu"
    out = F.scaled_dot_product_attention(
        q,
        k if groups else _for_each_head(k, q),
        v if groups else _for_each_head(v, q),
        None if mask is None else mask.to(q.dtype),
        options.dropout,
        bool(is_plain and is_causal),
        scale=options.scale,
        **({"enable_gqa": True} if groups else {}),
    )
    return out if out.dtype == dtype else out.to(dtype)


def _causal_flag(band: Band, queries: int, keys: int, shift: int) -> bool | None:
    """Return torch's `is_causal` for the band, or None if it takes a mask."""
    if band.chunk or 0 <= band.left < queries - 1 + shift:
        return None
    if band.right < 0 or band.right + shift >= keys - 1:
        return False
    return True if band.right + shift == 0 else None


def _scores(q: Tensor, k: Tensor, options: Options, shift: int) -> Tensor:
    scale = q.shape[3] ** -0.5 if options.scale is None else options.scale
    scores = (_widened(q) * scale) @ _for_each_head(_widened(k), q).transpose(2, 3)
    if options.softcap > 0:
        scores = (scores / options.softcap).tanh() * options.softcap
    return scores + _added_to_scores(q, k, options, shift)


def _added_to_scores(q: Tensor, k: Tensor, options: Options, shift: int) -> Tensor:
    positions = torch.arange(shift, shift + q.shape[2], device=q.device, dtype=torch.int32)[:, None]
    keys = torch.arange(k.shape[2], device=q.device, dtype=torch.int32)
    added = q.new_zeros((), dtype=torch.float32) if options.bias is None else options.bias
    if options.slopes is not None:
        added = added - options.slopes.detach().reshape(-1, q.shape[1], 1, 1) * (keys - positions).abs()
    return torch.where(options.band.allows(positions, keys), added, added.new_full((), -math.inf))


def _for_each_head(shared: Tensor, q: Tensor) -> Tensor:
    return shared if shared.shape[1] == q.shape[1] else shared.repeat_interleave(q.shape[1] // shared.shape[1], dim=1)


def _widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()
