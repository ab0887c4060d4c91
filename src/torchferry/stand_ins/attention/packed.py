"""Attention over sequences that lie end to end, in tensors of shape (tokens, heads, width)."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchferry.stand_ins.attention import dense
from torchferry.stand_ins.attention.dense import Options

# Beyond this, scores are computed again for the backward pass, so that memory grows only with the tokens.
_MOST_KEPT_SCORES = 2**21

Spans = Sequence[tuple[int, int]]  # the start and the length of each sequence


class _Run(NamedTuple):
    """Neighbouring sequences of one length, which go through the kernel as a batch."""

    q: Tensor
    k: Tensor
    v: Tensor
    options: Options


def spans_of(starts: Sequence[int], used: Sequence[int] | None = None) -> Spans:
    """Return each sequence's start and length. `starts` ends with the end of the last sequence."""
    lengths = [end - start for start, end in itertools.pairwise(starts)] if used is None else used
    return list(zip(starts[:-1], lengths, strict=True))


def attend(q: Tensor, k: Tensor, v: Tensor, q_spans: Spans, k_spans: Spans, options: Options) -> Tensor:
    """Return the attention within each sequence. A token that is in no sequence gives zeros."""
    runs, gaps = _runs(q, k, v, q_spans, k_spans, options)
    kept = [dense.kept_scores(*run) for run in runs]
    is_large = sum(kept) > _MOST_KEPT_SCORES
    outs = [dense.attend(*run, recompute=is_large and n > 0).flatten(0, 1) for run, n in zip(runs, kept, strict=True)]
    return _joined(outs, gaps, q.new_zeros((1, q.shape[1], v.shape[2])))


def log_sum_exp(q: Tensor, k: Tensor, q_spans: Spans, k_spans: Spans, options: Options, if_no_keys: float) -> Tensor:
    """Return the log-sum-exp of each query's scores, of shape (heads, tokens)."""
    runs, gaps = _runs(q, k, k, q_spans, k_spans, options)
    sums = [dense.log_sum_exp(run.q, run.k, run.options, if_no_keys).transpose(1, 2).flatten(0, 1) for run in runs]
    return _joined(sums, gaps, q.new_zeros((1, q.shape[1]), dtype=torch.float32)).t().contiguous()


def _runs(
    q: Tensor, k: Tensor, v: Tensor, q_spans: Spans, k_spans: Spans, options: Options
) -> tuple[list[_Run], list[int]]:
    """Return the runs, and how many queries lie unused before each run and after the last."""
    if not (q.dim() == k.dim() == v.dim() == 3 and len(k) == len(v) and len(q_spans) == len(k_spans)):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (q, k, v))
        raise RuntimeError(
            f"query, key and value must fit (tokens, heads, width) and hold the same number of sequences. They have "
            f"shapes {shapes}, with {len(q_spans)} and {len(k_spans)} sequences"
        )
    groups = list(_like_neighbours(q_spans, k_spans))
    (qs, gaps), (ks, _), (vs, _) = _cut(q, q_spans, groups), _cut(k, k_spans, groups), _cut(v, k_spans, groups)
    has_own_slopes = options.slopes is not None and options.slopes.dim() == 2
    own = [options._replace(slopes=options.slopes[g.start : g.stop]) if has_own_slopes else options for g in groups]  # type: ignore[index]
    return [_Run(*run) for run in zip(qs, ks, vs, own, strict=True)], gaps


def _like_neighbours(q_spans: Spans, k_spans: Spans) -> Iterator[range]:
    first = 0
    for n in range(1, len(q_spans) + 1):
        if n == len(q_spans) or any(s[n] != (s[n - 1][0] + s[n - 1][1], s[n - 1][1]) for s in (q_spans, k_spans)):
            yield range(first, n)
            first = n


def _cut(tensor: Tensor, spans: Spans, groups: list[range]) -> tuple[list[Tensor], list[int]]:
    """Return each group's tokens as a batch, and the gaps around them."""
    # One `split`, since the backward pass of each slice would fill a tensor of the whole size.
    sizes, at = [], 0
    for group in groups:
        start, length = spans[group.start]
        sizes += [start - at, length * len(group)]
        at = start + length * len(group)
    sizes.append(len(tensor) - at)
    if any(size < 0 for size in sizes):
        raise RuntimeError(f"the sequences' starts must rise, and end within the {len(tensor)} tokens")
    pieces = tensor.split(sizes)[1::2]
    batches = [p.unflatten(0, (len(group), spans[group.start][1])) for p, group in zip(pieces, groups, strict=True)]
    return batches, sizes[::2]


def _joined(pieces: list[Tensor], gaps: list[int], zero_row: Tensor) -> Tensor:
    parts = [zero_row.expand(gaps[0], *zero_row.shape[1:])]
    for piece, gap in zip(pieces, gaps[1:], strict=True):
        parts += [piece, zero_row.expand(gap, *zero_row.shape[1:])] if gap else [piece]
    return torch.cat(parts)
