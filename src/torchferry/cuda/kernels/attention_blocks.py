"""Attention in float32, a block of queries at a time. The backward pass computes each block's scores and mask again."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchferry.cuda.kernels import dropout, pieces
from torchferry.cuda.kernels.pieces import cast, raw

_SCORES_ON_THE_CPU, _SCORES_ON_A_DEVICE = 2**19, 2**24  # in a block; a device needs long kernels, and the CPU its cache
_FEWEST_ROWS = 64


class _Block(NamedTuple):
    rows: slice
    keys: slice  # those that its queries can see
    weights: Tensor
    logsumexp: Tensor
    kept: Tensor | None  # dropout's mask


class _Call:
    def __init__(self, tensors: Any, bias: Any, p: float, is_causal: bool, scale: float | None, seed: int) -> None:
        self.query, self.key, self.value = tensors
        self._bias, self._p, self._is_causal = bias, p, is_causal
        self.scale = self.query.shape[3] ** -0.5 if scale is None else scale
        self.dropout_scale = 1 / (1 - p) if p < 1 else 0.0
        self.repeats = self.query.shape[1] // self.key.shape[1]
        queries, keys, device = self.query.shape[2], self.key.shape[2], self.query.device
        most = _SCORES_ON_THE_CPU if self.query.is_cpu else _SCORES_ON_A_DEVICE
        # Under a causal mask, shorter blocks leave out more of what is hidden.
        self._rows = min(queries, max(_FEWEST_ROWS, min(most // keys, queries // 4 if is_causal else queries)))
        self._heads = max(most // (self._rows * keys), 1)
        self._future = raw.full((self._rows,) * 2, -math.inf, dtype=torch.float32, device=device).triu_(1)
        if p:
            self._masks: Any = (
                dropout.Masks(seed, p) if self.query.is_cpu else torch.Generator(device.type).manual_seed(seed)
            )

    def groups(self) -> Iterator[tuple[tuple[slice, slice], tuple[slice, slice], Tensor, Tensor, Tensor]]:
        """Yield where each group's queries and keys are, and then its scaled queries, keys and values."""
        for samples, heads, own in pieces.head_groups(self.query, self.key, self._heads):
            key, value = (each[samples, own] for each in (self.key, self.value))
            if self.repeats > 1:
                key, value = (each.repeat_interleave(self.repeats, 1) for each in (key, value))
            yield (
                (samples, heads),
                (samples, own),
                flat(self.query[samples, heads]) * self.scale,
                flat(key),
                flat(value),
            )

    def blocks(self, at: tuple[slice, slice], query: Tensor, key: Tensor) -> Iterator[_Block]:
        for rows in pieces.slices(query.shape[1], self._rows):
            keys = slice(0, min(rows.stop, key.shape[1]) if self._is_causal else key.shape[1])
            scores = raw.bmm(query[:, rows], key[:, keys].mT)
            if self._bias is not None:
                bias = pieces.part_of(self._bias, *at)[:, :, rows, keys]
                scores.view(-1, at[1].stop - at[1].start, *scores.shape[1:]).add_(bias)
            if self._is_causal and keys.stop > rows.start:
                scores[..., rows.start :].add_(self._future[: rows.stop - rows.start, : keys.stop - rows.start])
            largest = scores.detach().amax(-1, keepdim=True)
            if self._bias is not None and (not query.is_cpu or (largest == -math.inf).any()):
                sees_nothing = largest == -math.inf  # such a query gives zeros
                weights = scores.masked_fill_(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
                logsumexp = (largest - weights.detach().amax(-1, keepdim=True).log()).masked_fill_(sees_nothing, 0)
            else:
                weights = scores.softmax(-1)
                logsumexp = largest - weights.detach().amax(-1, keepdim=True).log()
            yield _Block(rows, keys, weights, logsumexp, self._mask_for(weights) if self._p else None)

    def _mask_for(self, weights: Tensor) -> Tensor:
        if weights.is_cpu:
            return self._masks.next(weights.numel()).view(weights.shape)
        return raw.empty_like(weights).bernoulli_(1 - self._p, generator=self._masks)


def flat(heads: Tensor) -> Tensor:
    """Return some heads as one batch of float32 matrices."""
    return cast(heads, torch.float32, memory_format=torch.contiguous_format).flatten(0, 1)


def _empty_like(tensor: Tensor, width: int) -> Tensor:
    """Return memory with the same order of axes, and another width."""
    shape, order = (*tensor.shape[:3], width), sorted(range(3), key=tensor.stride, reverse=True)
    return raw.empty_permuted(shape, [*order, 3], dtype=tensor.dtype, device=tensor.device)


@pieces.unfollowed
def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Any:
    seed = dropout.new_seed() if dropout_p else raw.zeros((), dtype=torch.int64, device="cpu")
    call = _Call((query, key, value), bias, dropout_p, is_causal, scale, int(seed))
    output, padded = _empty_like(query, value.shape[3]), math.ceil(query.shape[2] / 32) * 32  # as CUDA pads it
    logsumexp = raw.zeros((*query.shape[:2], padded), dtype=torch.float32, device=query.device)
    for at, _, queries, keys, values in call.groups():
        own_output, own_sums = output[at], logsumexp[at]
        for block in call.blocks(at, queries, keys):
            weights = block.weights if block.kept is None else block.weights.mul_(block.kept)
            mixed = raw.bmm(weights, values[:, block.keys]).mul_(call.dropout_scale)
            own_output[:, :, block.rows].copy_(mixed.unflatten(0, own_output.shape[:2]))
            own_sums[:, :, block.rows].copy_(block.logsumexp.view(*own_sums.shape[:2], -1))
    return output, logsumexp, seed, raw.zeros_like(seed)


@pieces.unfollowed
def backward(gradient: Tensor, *args: Any, scale: float | None = None) -> Any:
    *tensors, bias, output, logsumexp, seed, _, dropout_p, wanted = args[:10]
    call = _Call(tensors, bias, dropout_p, any(args[10:]), scale, int(seed))
    results = [_empty_like(each, each.shape[3]) for each in tensors]
    has_bias = wanted[3] and bias is not None
    of_bias = raw.zeros(bias.shape, dtype=bias.dtype, device=bias.device) if has_bias else None
    for at, keys_at, queries, keys, values in call.groups():
        of_output, sums = flat(gradient[at]), logsumexp[at].flatten(0, 1)[..., None]
        of_weights_sum = (of_output * flat(output[at])).sum(-1, keepdim=True)
        of_queries, of_keys, of_values = (raw.zeros_like(each) for each in (queries, keys, values))
        for rows, seen, weights, own_sums, kept in call.blocks(at, queries, keys):
            share = (own_sums - sums[:, rows]).exp_()  # 1, unless the caller has merged several calls' keys
            of_mixed = of_output[:, rows] * (share * call.dropout_scale)
            dropped = weights if kept is None else weights * kept
            of_values[:, seen].add_(raw.bmm(dropped.mT, of_mixed))
            of_scores = raw.bmm(of_mixed, values[:, seen].mT).mul_(dropped)
            of_scores.addcmul_(weights, of_weights_sum[:, rows] * share, value=-1)
            of_queries[:, rows].copy_(raw.bmm(of_scores, keys[:, seen]).mul_(call.scale))
            of_keys[:, seen].add_(raw.bmm(of_scores.mT, queries[:, rows]))
            if of_bias is not None:
                of_bias[at][:, :, rows, seen].copy_(of_scores.unflatten(0, of_bias[at].shape[:2]))
        results[0][at].copy_(of_queries.unflatten(0, results[0][at].shape[:2]))
        for result, part in zip(results[1:], (of_keys, of_values), strict=True):
            part = part.unflatten(0, (*result[keys_at].shape[:2], call.repeats))
            result[keys_at].copy_(part.sum(2) if call.repeats > 1 else part[:, :, 0])
    return *results, of_bias
