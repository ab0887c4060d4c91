"""How each operator that `widening.py` computes in float32 is cut up when its tensors are large.

Each function is given the widening kernel, the CPU's own, and the call's arguments. It returns None for a small call.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from torchferry._patch.interceptor import Function
from torchferry.cuda.kernels import losses, pieces
from torchferry.cuda.kernels.pieces import PIECE, cast, raw, widened

_LARGE = 4 * PIECE


def _joined(compute: Function, length: int, size: int, axis: int = 0) -> Tensor | None:
    """Join `compute(part)` for the parts of an axis. `size` is the number of elements in the largest tensor."""
    result = None
    for part in pieces.slices(length, _LARGE * length // size) if size > _LARGE else ():
        piece = compute(part)
        shape = *piece.shape[:axis], length, *piece.shape[axis + 1 :]
        result = pieces.empty_as(piece, shape, piece.dtype) if result is None else result
        result.narrow(axis, part.start, piece.shape[axis]).copy_(piece)
    return result


def _by_planes(dimensions: int, widening: Function, native: Function, *args: Any) -> Tensor | None:
    """Resample or pool some samples at a time, or some channels of a single one. A batch has `dimensions` axes."""
    first = args[0]
    axis = int(len(first) == 1 and first.dim() == dimensions)
    sizes = [each for each in args[2:3] if isinstance(each, list) and len(each) == 4]  # a backward pass's input size

    def compute(part: slice) -> Tensor:
        def cut(value: Any) -> Any:
            if any(value is size for size in sizes):
                return [*value[:axis], part.stop - part.start, *value[axis + 1 :]]
            return value.narrow(axis, part.start, part.stop - part.start) if isinstance(value, Tensor) else value

        return widening(*map(cut, args))

    largest = max([each.numel() for each in args if isinstance(each, Tensor)] + [torch.Size(s).numel() for s in sizes])
    return _joined(compute, first.shape[axis], largest, axis)


def _fft(widening: Function, native: Function, input: Tensor, axes: list[int], *options: Any) -> Tensor | None:
    if 0 in axes:
        return None
    return _joined(lambda part: widening(input[part], axes, *options), len(input), input.numel())


def _by_columns(rows_at: int, widening: Function, native: Function, gradient: Tensor, *args: Any) -> Tensor | None:
    """Sum an embedding's gradient for some of its features at a time. `args[rows_at]` is its number of rows."""

    def compute(part: slice) -> Tensor:
        # A bag that takes the maximum has an index for each feature.
        own = (each[:, part] if n == 3 < rows_at and each.dim() == 2 else each for n, each in enumerate(args))
        return widening(gradient[..., part].contiguous(), *own)

    return _joined(compute, gradient.shape[-1], max(gradient.numel(), args[rows_at] * gradient.shape[-1]), axis=1)


def _norm_backward(widening: Function, native: Function, gradient: Tensor, input: Tensor, *args: Any) -> Any:
    """Compute some samples at a time, and sum the weight's and the bias's gradients in float32."""
    if input.numel() <= _LARGE:
        return None
    is_layer_norm = isinstance(args[0], list)
    mean, deviation = args[is_layer_norm : is_layer_norm + 2]
    shape, count = input.shape, mean.numel() if is_layer_norm else len(input)
    if is_layer_norm:
        gradient, input = (each.reshape(count, *args[0]) for each in (gradient, input))

    def gradients(part: slice) -> Any:
        own = [each.reshape(count, -1)[part] for each in (mean, deviation)]
        rest = [args[0], *own, *args[3:]] if is_layer_norm else [*own, args[2], part.stop - part.start, *args[4:]]
        return native(*map(widened, (gradient[part], input[part], *rest)))

    of_input, *others = pieces.backward_by_samples(gradients, input, _LARGE * count // input.numel())
    return of_input if of_input is None else of_input.view(shape), *others


def _nll_loss(widening: Function, native: Function, input: Tensor, target: Tensor, *options: Any) -> Any:
    if not losses.is_worth_picking(input, options[0]):
        return None
    results = losses.of_picked_scores(lambda *args: native(*args)[0], input, target, *options)
    return tuple(cast(each, input.dtype) for each in results)


def _attention(widening: Function, native: Function, *args: Any, attn_mask: Any = None, **options: Any) -> Any:
    """Attend, or go backward, with some heads at a time. The backward pass takes a gradient before the query."""
    is_backward = len(args) > 3 and isinstance(args[3], Tensor)
    query, key, value = args[is_backward : is_backward + 3]
    if max(query.numel(), key.numel(), 0 if attn_mask is None else attn_mask.numel()) <= _LARGE:
        return None
    of_a_head = max(query[0, 0].numel(), key[0, 0].numel())
    if attn_mask is not None and attn_mask.dim() == 4 and attn_mask.shape[:2].numel() > 1:
        of_a_head = max(of_a_head, attn_mask[0, 0].numel() * attn_mask.shape[1] // query.shape[1])
    if is_backward:
        results = [raw.empty_like(each) for each in (query, key, value)]
    else:
        results = [raw.empty_like(query), raw.empty(query.shape[:3], dtype=torch.float32, device="cpu")]
    # The backward kernel gives each thread whole heads.
    for samples, heads, own in pieces.head_groups(query, key, max(PIECE // of_a_head, torch.get_num_threads())):
        places = [(samples, own if n - is_backward in (1, 2) else heads) for n in range(len(args))]
        parts = [each[at] if isinstance(each, Tensor) else each for each, at in zip(args, places, strict=True)]
        mask = None if attn_mask is None else widened(pieces.part_of(attn_mask, samples, heads))
        for n, piece in enumerate(native(*map(widened, parts), attn_mask=mask, **options)):
            results[n][samples, own if is_backward and n else heads].copy_(piece)
    return tuple(results)


KERNELS: dict[str, Function] = {
    **{
        f"{name}{direction}": functools.partial(_by_planes, dimensions)
        for name, dimensions in (("avg_pool3d", 5), ("_upsample_bilinear2d_aa", 4), ("_upsample_bicubic2d_aa", 4))
        for direction in ("", "_backward")
    },
    **dict.fromkeys(("_fft_r2c", "_fft_c2r", "_fft_c2c"), _fft),
    "embedding_dense_backward": functools.partial(_by_columns, 1),
    "_embedding_bag_dense_backward": functools.partial(_by_columns, 4),
    **dict.fromkeys(("native_layer_norm_backward", "native_group_norm_backward"), _norm_backward),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward"), _nll_loss),
    **{f"_scaled_dot_product_flash_attention_for_cpu{direction}": _attention for direction in ("", "_backward")},
}
