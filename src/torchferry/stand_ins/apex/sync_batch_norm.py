"""apex's SyncBatchNorm on top of torch's, which the redirect makes work without a GPU."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.batchnorm import _BatchNorm


class SyncBatchNorm(torch.nn.SyncBatchNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, process_group)
        self.channel_last, self.fuse_relu = channel_last, fuse_relu

    def _specify_process_group(self, process_group: Any) -> None:
        self.process_group = process_group

    def _specify_channel_last(self, channel_last: bool) -> None:
        self.channel_last = channel_last

    def forward(self, input: torch.Tensor, z: torch.Tensor | None = None) -> torch.Tensor:
        channels = -1 if self.channel_last else 1
        output = super().forward(input.movedim(channels, 1).contiguous()).movedim(1, channels).contiguous()
        if z is not None:
            output = output + z
        return output.relu() if self.fuse_relu else output


def convert_syncbn_model(module: Any, process_group: Any = None, channel_last: bool = False) -> Any:
    """Replace each batch norm by a SyncBatchNorm. As in apex, but not torch, it has new parameters and is training."""
    converted = module
    if isinstance(module, _BatchNorm):
        options = module.eps, module.momentum, module.affine, module.track_running_stats, process_group, channel_last
        converted = SyncBatchNorm(module.num_features, *options)
        for name in ("running_mean", "running_var", "num_batches_tracked"):
            setattr(converted, name, getattr(module, name))
        for name in ("weight", "bias") if module.affine else ():
            setattr(converted, name, torch.nn.Parameter(getattr(module, name).detach().clone()))
    for name, child in module.named_children():
        converted.add_module(name, convert_syncbn_model(child, process_group, channel_last))
    return converted


def create_syncbn_process_group(group_size: int) -> Any:
    if group_size == 0:
        return None
    ranks = dist.get_world_size()
    if ranks % group_size:
        raise ValueError(f"{ranks} ranks cannot be split into groups of {group_size}")
    # Every rank must take part in making each group.
    groups = [dist.new_group(list(range(first, first + group_size))) for first in range(0, ranks, group_size)]
    return groups[dist.get_rank() // group_size]
