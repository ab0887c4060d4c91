"""Cross-entropy in float32, with label smoothing, a scale on the logits and the z-loss."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchferry.stand_ins.definition import refuse_arguments


def cross_entropy_loss(
    logits: Tensor,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,  # it only allows the kernel to reuse the logits' memory
    process_group: Any = None,
) -> tuple[Tensor, Tensor]:
    """Return each row's loss, and the part of it that is the z-loss."""
    is_split = process_group is not None and torch.distributed.get_world_size(process_group) > 1
    refuse_arguments("cross_entropy_loss", precomputed_lse=precomputed_lse is not None, process_group=is_split)
    if logits.dim() != 2 or labels.shape != logits.shape[:1]:
        shapes = f"{tuple(logits.shape)} and {tuple(labels.shape)}"
        raise ValueError(f"the logits must be (rows, classes) and the labels (rows,), not {shapes}")
    logits, ignored = logits.float() if logit_scale == 1 else logits.float() * logit_scale, labels == ignore_index
    log_total = logits.logsumexp(-1)
    target = logits.gather(1, labels.masked_fill(ignored, 0).long()[:, None])[:, 0]
    if label_smoothing:
        target = (1 - label_smoothing) * target + label_smoothing * logits.mean(-1)
    z_loss = lse_square_scale * log_total.square()
    return (log_total - target + z_loss).masked_fill(ignored, 0), z_loss.detach().masked_fill(ignored, 0)


class CrossEntropyLoss(torch.nn.Module):
    def __init__(
        self,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        lse_square_scale: float = 0.0,
        inplace_backward: bool = False,
        process_group: Any = None,
        return_z_loss: bool = False,
    ) -> None:
        super().__init__()
        if reduction not in ("mean", "none", "sum"):
            raise NotImplementedError("Only support reduction = 'mean' or 'none' or 'sum'")
        self.ignore_index, self.reduction, self.label_smoothing = ignore_index, reduction, label_smoothing
        self.logit_scale, self.lse_square_scale, self.return_z_loss = logit_scale, lse_square_scale, return_z_loss
        self.inplace_backward, self.process_group = inplace_backward, process_group

    def forward(self, input: Tensor, target: Tensor, precomputed_lse: Tensor | None = None) -> Any:
        settings = self.label_smoothing, self.logit_scale, self.lse_square_scale, self.ignore_index
        loss, z_loss = cross_entropy_loss(input, target, precomputed_lse, *settings, process_group=self.process_group)
        if self.reduction != "none":
            count = (target != self.ignore_index).sum() if self.reduction == "mean" else 1
            loss, z_loss = loss.sum() / count, z_loss.sum() / count
        return (loss, z_loss) if self.return_z_loss else loss
