"""Packed attention whose lengths are in tensors.

Neither torch.compile nor a graph capture may read those, so each of them sees one operator that reads them itself.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchferry import _release, _torch
from torchferry.stand_ins.attention import packed
from torchferry.stand_ins.attention.dense import Band, Options

_TILE = 128  # the real kernel covers the longest sequence that it was told of, rounded up to this
_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor q_starts, Tensor? q_used, Tensor k_starts, Tensor? k_used, Tensor? slopes, "
    "SymInt longest, SymInt[] band, float? scale, float softcap"
)
_TENSORS = 8


def spans_in(starts: Tensor, used: Tensor | None = None) -> packed.Spans:
    return packed.spans_of(starts.tolist(), None if used is None else used.tolist())


def attend(q: Tensor, k: Tensor, v: Tensor, bounds: list[Tensor | None], longest: Any, options: Options) -> Tensor:
    """Attend to packed sequences. `bounds` are their starts and used lengths for the queries, then for the keys."""
    is_traced = _release.HAS_CUSTOM_OPERATORS and (_torch.is_compiling() or _torch.C._len_torch_dispatch_stack())
    if not is_traced or options.dropout:  # the operator's backward pass could not repeat the draws
        return _attend(q, k, v, bounds, longest, options)
    band, longest = [int(number) for number in options.band], len(q) if isinstance(longest, Tensor) else longest
    settings = options.slopes, longest, band, options.scale, options.softcap
    return torch.ops.torchferry.packed_attention(q, k, v, *bounds, *settings)


def _attend(q: Tensor, k: Tensor, v: Tensor, bounds: list[Any], longest: Any, options: Options) -> Tensor:
    q_spans, k_spans = spans_in(*bounds[:2]), spans_in(*bounds[2:])
    needed = max((length for _, length in q_spans), default=0)
    if needed > -(-int(longest) // _TILE) * _TILE:
        raise ValueError(f"max_seqlen is {int(longest)}, but a sequence has {needed} tokens, so a GPU would skip some")
    return packed.attend(q, k, v, q_spans, k_spans, options)


def _forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    *bounds, slopes, longest, band, scale, softcap = rest
    return _attend(q, k, v, bounds, longest, Options(Band(*band), scale, 0.0, softcap, slopes))


def _backward(gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    keys, switch_off = _torch.C.DispatchKey, _torch.C._SetExcludeDispatchKeyGuard
    # An operator's kernel runs with autograd switched off.
    with switch_off(keys.AutogradFunctionality, False), switch_off(keys.ADInplaceOrView, False), torch.enable_grad():
        q, k, v = (tensor.detach().requires_grad_() for tensor in (q, k, v))
        return tuple(g.contiguous() for g in torch.autograd.grad(_forward(q, k, v, *rest), (q, k, v), gradient))


def _define_operators() -> None:
    def define(name: str, kernel: Any, schema: str) -> Any:
        return torch.library.custom_op(f"torchferry::{name}", kernel, mutates_args=(), schema=schema)

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:_TENSORS])
        ctx.rest = inputs[_TENSORS:]

    def differentiate(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        inputs = *ctx.saved_tensors, *ctx.rest
        return *backward(gradient, *inputs), *[None] * (len(inputs) - 3)

    forward = define("packed_attention", _forward, f"({_ARGUMENTS}) -> Tensor")
    backward = define("packed_attention_backward", _backward, f"(Tensor g, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)")
    forward.register_fake(lambda q, k, v, *rest: q.new_empty((*q.shape[:2], v.shape[2])))
    backward.register_fake(lambda gradient, *rest: tuple(tensor.new_empty(tensor.shape) for tensor in rest[:3]))
    forward.register_autograd(differentiate, setup_context=remember)


if _release.HAS_CUSTOM_OPERATORS:
    _define_operators()
