"""The negative log-likelihood of 16-bit scores, in float32. Only the scores that it picks are widened."""

from __future__ import annotations

import torch
from torch import Tensor

from torchferry._patch.interceptor import Function
from torchferry.cuda.kernels.pieces import PIECE, WIDER, cast

_NONE, _MEAN = 0, 1  # torch's reductions


def is_worth_picking(input: Tensor, weight: Tensor | None) -> bool:
    is_weight_plain = weight is None or (weight.shape == input.shape[1:2] and not weight.requires_grad)
    return (
        type(input) is Tensor and input.dtype in WIDER and input.dim() > 1 and input.numel() > PIECE and is_weight_plain
    )


def of_picked_scores(
    nll_loss: Function,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
) -> tuple[Tensor, Tensor]:
    """Return the loss and the targets' total weight. `nll_loss` is torch's, which is exact if it only picks."""
    losses = cast(nll_loss(input, target, None, _NONE, ignore_index), torch.float32)
    shares = target != ignore_index
    if weight is not None:
        shares = cast(weight, torch.float32)[cast(target, torch.int64) * shares] * shares
        losses = losses * shares
    total = shares.sum(dtype=torch.float32)
    return losses if reduction == _NONE else losses.sum() / total if reduction == _MEAN else losses.sum(), total
