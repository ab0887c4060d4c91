"""Computing a large result piece by piece, so that each float32 copy is small and stays in the cache."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchferry import _torch
from torchferry._patch.interceptor import Function

PIECE = 2**19  # elements
WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}

# Past the redirect's wrappers, which would mark a result's side before the follower can.
raw: Any = _torch.C._VariableFunctions
cast = _torch.C._TensorBase.to


def unfollowed(kernel: Function) -> Function:
    """Keep a kernel's own calls from function modes and autocast, which are both on in a backward pass."""

    @functools.wraps(kernel)
    def call(*args: Any, **kwargs: Any) -> Any:
        with _torch.C.DisableTorchFunction(), _torch.C._DisableAutocast():
            return kernel(*args, **kwargs)

    return call


def widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return cast(value, WIDER[value.dtype]) if value.dtype in WIDER else value
    return WIDER.get(value, value) if isinstance(value, torch.dtype) else value


def slices(length: int, step: int) -> list[slice]:
    """Cut a length into slices of about one size, none longer than `step`."""
    step = math.ceil(length / math.ceil(length / max(step, 1))) if length else 1
    return [slice(start, min(start + step, length)) for start in range(0, max(length, 1), step)]


def empty_as(piece: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return memory for a whole result, with its channels last if its piece has them so."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    layout = formats.get(piece.dim()) if piece.dim() > 3 and piece.stride(1) == 1 < piece.stride(-1) else None
    return raw.empty(shape, dtype=dtype, device=piece.device, memory_format=layout)


def tile_sizes(lengths: Sequence[int], cells: Sequence[int], most: int) -> list[int]:
    """Return the steps along the rows, the columns and the summed axis of a product, so that no tile exceeds `most`.

    `cells` is how many elements stand at each position of the result, the left factor and the right one.
    """
    steps, axes_of = list(lengths), ((0, 1), (0, 2), (2, 1))
    while True:
        size, axes = max(
            (steps[a] * steps[b] * cell, (a, b))
            for (a, b), cell in zip(axes_of, cells, strict=True)
            if steps[a] * steps[b] > 1 or max(steps) == 1
        )
        if size <= most or max(steps) == 1:
            return steps
        axis = max(axes, key=steps.__getitem__)
        steps[axis] = math.ceil(steps[axis] / 2)


def contract(
    lengths: Sequence[int], steps: Sequence[int], product: Callable[[slice, slice, slice], Tensor], dtype: torch.dtype
) -> Tensor:
    """Return the tensor whose tile at some rows and columns is the sum of `product(rows, columns, summed)`."""
    all_rows, all_columns, all_summed = map(slices, lengths, steps)
    result = None
    for rows in all_rows:
        for columns in all_columns:
            tile = product(rows, columns, all_summed[0])
            for summed in all_summed[1:]:
                tile = widened(tile).add_(product(rows, columns, summed))
            if len(all_rows) == len(all_columns) == 1:
                return cast(tile, dtype)
            result = empty_as(tile, (*lengths[:2], *tile.shape[2:]), dtype) if result is None else result
            result[rows, columns].copy_(tile)
    assert result is not None
    return result


def backward_by_samples(gradients: Callable[[slice], Any], input: Tensor, step: int) -> tuple[Any, ...]:
    """Return a layer's gradients from those of `step` samples at a time: the input's joined, the parameters' summed."""
    of_input, sums = None, [None, None]
    for samples in slices(len(input), step):
        piece, *others = gradients(samples)
        if piece is not None:
            of_input = empty_as(piece, input.shape, input.dtype) if of_input is None else of_input
            of_input[samples].copy_(piece)
        sums = [new if old is None else widened(old).add_(new) for old, new in zip(sums, others, strict=True)]
    return of_input, *(each if each is None else cast(each, input.dtype) for each in sums)


def broadcasts(tensor: Tensor, shape: Sequence[int]) -> bool:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.dim() <= len(shape) and all(own in (1, wanted) for own, wanted in pairs)


def head_groups(query: Tensor, key: Tensor, most: int) -> Iterator[tuple[slice, slice, slice]]:
    """Cut attention into groups of about `most` heads. Yields their samples, query heads and key heads."""
    heads, repeats = query.shape[1], query.shape[1] // key.shape[1]
    for samples in slices(len(query), most // heads):
        for own in slices(key.shape[1], most // repeats):
            yield samples, slice(own.start * repeats, own.stop * repeats), own


def part_of(mask: Tensor, samples: slice, heads: slice) -> Tensor:
    """Return what a mask, which may be broadcast, holds for some samples and heads."""
    mask = mask[(None,) * (4 - mask.dim())]
    return mask[samples if len(mask) > 1 else slice(None), heads if mask.shape[1] > 1 else slice(None)]
