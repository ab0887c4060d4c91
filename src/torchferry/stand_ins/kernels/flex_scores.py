"""The arithmetic of flex_attention. torch.compile traces all of it, so nothing here reads a tensor's values."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from torchferry._patch.interceptor import Function


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Function | None,
    blocks: tuple[Any, ...],
    scale: float,
    wants_statistics: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, and each row's log-sum-exp and largest score. `blocks` is a `BlockMask` as a tuple."""
    dtype, device = query.dtype, query.device
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    indices = [torch.arange(size, device=device) for size in (*query.shape[:3], key.shape[2])]
    with torch.autocast(device.type, enabled=False):
        query, groups = query.to(wide), query.shape[1] // key.shape[1]
        key, value = (x.to(wide).repeat_interleave(groups, 1).expand(query.shape[0], -1, -1, -1) for x in (key, value))
        allowed = _allowed(blocks, indices)
        if score_mod is None and not wants_statistics:
            is_empty = ~allowed.any(-1, keepdim=True)
            out = torch.nn.functional.scaled_dot_product_attention(query, key, value, allowed | is_empty, scale=scale)
            return out.masked_fill(is_empty, 0).to(dtype), query.new_empty(0), query.new_empty(0)
        scores = query @ key.mT * scale
        if score_mod is not None:
            # Masked before as well, since the function's gradient need not be finite where it does not apply.
            scores = _at_each_position(score_mod, indices, scores.masked_fill(~allowed, 0)).to(wide)
        scores = scores.masked_fill(~allowed, -math.inf)
        largest = scores.detach().amax(-1)
        is_empty = (largest == -math.inf).unsqueeze(-1)
        scores = scores.masked_fill(is_empty, 0)
        out = (scores.softmax(-1) @ value).masked_fill(is_empty, 0).to(dtype)
        if not wants_statistics:
            return out, query.new_empty(0), query.new_empty(0)
        return out, scores.logsumexp(-1).masked_fill(is_empty.squeeze(-1), -math.inf), largest


def _allowed(blocks: tuple[Any, ...], indices: list[Tensor]) -> Tensor:
    """Return the mask. As in the kernel, `mask_mod` decides only in partial blocks; unlisted blocks are skipped."""
    counts, columns, full_counts, full_columns = blocks[2:6]
    height, width, mask_mod = blocks[-3:]
    row_blocks, column_blocks = indices[2] // height, indices[3] // width
    column_count = (indices[3].shape[0] + width - 1) // width

    def listed(counts: Tensor, columns: Tensor) -> Tensor:
        is_used = torch.arange(columns.shape[-1], device=columns.device) < counts.unsqueeze(-1)
        slots = torch.where(is_used & (columns < column_count), columns, column_count).long()
        table = columns.new_zeros((*slots.shape[:-1], column_count + 1)).scatter(-1, slots, 1) > 0
        table = table.reshape(*[1] * (4 - table.dim()), *table.shape)
        for dim in (0, 1):
            if table.shape[dim] not in (1, indices[dim].shape[0]):
                table = table.index_select(dim, indices[dim] % table.shape[dim])
        return table.index_select(2, row_blocks).index_select(3, column_blocks)

    mask = _at_each_position(mask_mod, indices)
    for dim in (0, 1):
        if mask.stride(dim) == 0:  # the same in every batch or head, so one copy will do
            mask = mask.narrow(dim, 0, 1)
    mask = mask.bool() & listed(counts, columns)
    return mask if full_counts is None else mask | listed(full_counts, full_columns)


def _at_each_position(function: Function, indices: list[Tensor], *scores: Tensor) -> Tensor:
    """Map a function of one batch, head, query and key over all of them."""
    for axis in (3, 2, 1, 0):
        function = torch.vmap(function, (*[0] * len(scores), *[0 if other == axis else None for other in range(4)]))
    with _IndexByTensors():
        return function(*scores, *indices)


class _IndexByTensors(torch.overrides.TorchFunctionMode):
    """Makes `table[i]` index by the tensor `i`. It would read a scalar one as a number, which vmap cannot do."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__getitem__:
            table, index = args[0], args[1] if isinstance(args[1], (tuple, list)) else (args[1],)
            has_tensors = any(isinstance(item, Tensor) for item in index)
            if has_tensors and all(isinstance(item, (Tensor, int)) or item == slice(None) for item in index):
                return torch.ops.aten.index(table, [_as_tensor_index(item, table) for item in index])
        return func(*args, **(kwargs or {}))


def _as_tensor_index(item: Any, table: Tensor) -> Tensor | None:
    if isinstance(item, slice):
        return None
    return item if isinstance(item, Tensor) else table.new_full((), item, dtype=torch.int64)
