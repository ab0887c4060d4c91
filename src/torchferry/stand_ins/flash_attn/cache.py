"""Decoding: new keys and values are written into a cache, and the queries attend to what it then holds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchferry import devices
from torchferry.stand_ins.attention import dense
from torchferry.stand_ins.attention.dense import Options
from torchferry.stand_ins.flash_attn import functions, rotary


class Cache(NamedTuple):
    keys: Tensor
    values: Tensor
    lengths: int | Tensor | None
    rows: Tensor | None  # the row that each sequence has
    left_padding: Tensor | None
    pages: Tensor | None  # if given, each sequence has these rows, one after another


class Rotation(NamedTuple):
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,  # it only tunes the CUDA kernel
    return_softmax_lse: bool = False,
) -> Any:
    options = functions.options_of(0.0, softmax_scale, causal, window_size, softcap, alibi_slopes)
    cache = Cache(k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    if return_softmax_lse:
        functions.check_log_sum_exp("return_softmax_lse", options)
    rotation = Rotation(rotary_cos, rotary_sin, rotary_interleaved)
    return decode(q, k, v, cache, rotation, options, math.inf if return_softmax_lse else None)


@torch.no_grad()
def decode(*args: Any) -> Any:
    """Attend to a cache. CUDA's kernel reads its lengths on the device, so a graph must record this call whole."""
    return devices.pretended.as_one_operator(_decode, *args)


def _decode(
    q: Tensor, k: Any, v: Any, cache: Cache, rotation: Rotation, options: Options, no_keys: float | None
) -> Any:
    """Extend the cache and attend to it. `no_keys` asks for the log-sum-exp too, and is its value for an empty row."""
    if (k is None) != (v is None) or (k is not None and cache.lengths is None):
        raise RuntimeError("to add to the cache, pass k, v and cache_seqlens together")
    if (rotation.cos is None) != (rotation.sin is None) or (rotation.cos is not None and k is None):
        raise RuntimeError("rotary_cos and rotary_sin go together, and only with new keys and values")
    batch, page = len(q), cache.keys.shape[1]
    room = page if cache.pages is None else page * cache.pages.shape[1]
    lengths, starts = _for_each(cache.lengths, room, batch), _for_each(cache.left_padding, 0, batch)
    rows, added = range(batch) if cache.rows is None else cache.rows.tolist(), 0 if k is None else k.shape[1]
    if max(lengths) + added > room:
        raise RuntimeError(f"the cache has room for {room} tokens in a sequence, and needs {max(lengths) + added}")
    if rotation.cos is not None:
        q, k = _rotated(q, k, lengths, rotation, options)
    outs, sums = [], []
    for n in range(batch):
        new, seen = (_slots(cache, n, rows[n], start, lengths[n] + added) for start in (lengths[n], starts[n]))
        if k is not None:
            cache.keys[new], cache.values[new] = k[n].to(cache.keys.dtype), v[n].to(cache.values.dtype)
        own = options._replace(slopes=options.slopes[n]) if getattr(options.slopes, "ndim", 0) == 2 else options  # type: ignore[index]
        outs.append(dense.attend(q[n, None], cache.keys[seen][None], cache.values[seen][None], own))
        if no_keys is not None:
            sums.append(dense.log_sum_exp(q[n, None], cache.keys[seen][None], own, no_keys))
    return (torch.cat(outs), torch.cat(sums)) if sums else torch.cat(outs)


def _for_each(given: int | Tensor | None, default: int, batch: int) -> list[int]:
    return given.expand(batch).tolist() if isinstance(given, Tensor) else [default if given is None else given] * batch


def _slots(cache: Cache, sequence: int, row: int, start: int, end: int) -> tuple[Any, Any]:
    if cache.pages is None:
        return row, slice(start, end)
    positions, page = torch.arange(start, end, device=cache.pages.device), cache.keys.shape[1]
    return cache.pages[sequence].long()[positions.div(page, rounding_mode="floor")], positions % page


def _rotated(q: Tensor, k: Tensor, lengths: list[int], rotation: Any, options: Options) -> tuple[Tensor, Tensor]:
    def rotate(x: Tensor, step: int) -> Tensor:
        positions = torch.tensor(lengths, device=x.device)[:, None] + step * torch.arange(x.shape[1], device=x.device)
        return rotary.rotated(x, rotation.cos[positions], rotation.sin[positions], rotation.interleaved)

    # With no mask, every query counts as being at the first new position.
    return rotate(q, int(max(options.band.left, options.band.right) >= 0 or options.band.chunk > 0)), rotate(k, 1)
