"""`bert_padding`: between padded batches and sequences that lie end to end."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchferry.stand_ins import unpacking


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return index_first_axis(input, indices), input.view_as(input)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    return values.new_zeros((first_axis_dim, *values.shape[1:])).index_put((indices.long(),), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def unpad_input(hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None) -> tuple[Any, ...]:
    """Drop the padding. A line that unpacks four values gets four, as before release 2.7; any other gets five."""
    held = attention_mask if unused_mask is None else attention_mask + unused_mask
    results = _unpadded(hidden_states, held, held.sum(-1))
    return results if unpacking.use_by_caller() == 4 else (*results, attention_mask.sum(-1).int())


def unpad_input_for_concatenated_sequences(hidden_states: Tensor, attention_mask_in_length: Tensor) -> tuple[Any, ...]:
    """Drop the padding. Each row of the mask lists the lengths of the sequences in that row, and then zeros."""
    lengths = attention_mask_in_length
    held = torch.arange(lengths.shape[-1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _unpadded(hidden_states, held, lengths[lengths != 0])


def _unpadded(hidden_states: Tensor, held: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices, starts = held.flatten().nonzero()[:, 0], F.pad(lengths.cumsum(0), (1, 0)).int()
    return index_first_axis(hidden_states.flatten(0, 1), indices), indices, starts, int(lengths.max())
