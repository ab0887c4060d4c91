"""SyncBatchNorm in plain operators, since torch's kernels for it exist only on GPUs."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from torchferry import _torch
from torchferry._patch.interceptor import Function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.cuda.target import Target
from torchferry.findings.rules import Rule

SYNC_BATCH_NORM = Rule(
    "sync-batch-norm",
    "cuda",
    "SyncBatchNorm has kernels only for GPUs, so it is computed in plain operators.",
    "Convert to it only on CUDA.",
    "computed in plain operators",
    "ValueError: SyncBatchNorm expected input tensor to be on GPU",
)


def install(patches: Patches, target: Target) -> None:
    def make(original: Function) -> Function:
        def forward(norm: Any, input: torch.Tensor) -> torch.Tensor:
            if not (norm.training and _torch.is_distributed() and dist.get_world_size(norm.process_group) > 1):
                return torch.nn.modules.batchnorm._BatchNorm.forward(norm, input)
            target.log.record(SYNC_BATCH_NORM, "SyncBatchNorm")
            return _normalise_across_ranks(norm, input)

        return forward

    wrap_method(patches, torch.nn.SyncBatchNorm, "forward", make)
    ddp = torch.nn.parallel.DistributedDataParallel
    wrap_method(patches, ddp, "_passing_sync_batchnorm_handle", lambda _: lambda self, module: None)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group, total = group, tensor.to("cpu", copy=True).contiguous()
        dist.all_reduce(total, group=group)
        return total.to(tensor.device)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _SumOverRanks.apply(gradient, ctx.group), None


def _normalise_across_ranks(norm: Any, input: torch.Tensor) -> torch.Tensor:
    norm._check_input_dim(input)
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    axes, per_channel = [0, *range(2, input.dim())], [-1] + [1] * (input.dim() - 2)
    local_count = values.new_tensor([values.numel() // values.shape[1]])
    totals = _SumOverRanks.apply(torch.cat([values.sum(axes), local_count]), norm.process_group)
    count = totals[-1].detach()
    mean = totals[:-1] / count
    centred = values - mean.view(per_channel)
    variance = _SumOverRanks.apply(centred.square().sum(axes), norm.process_group) / count
    if norm.track_running_stats:
        with torch.no_grad():
            norm.num_batches_tracked += 1
            weight = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
            norm.running_mean.lerp_(mean.to(norm.running_mean), weight)
            norm.running_var.lerp_((variance * count / (count - 1)).to(norm.running_var), weight)
    output = centred * (variance + norm.eps).rsqrt().view(per_channel)
    if norm.weight is not None:
        output = output * norm.weight.view(per_channel)
    if norm.bias is not None:
        output = output + norm.bias.view(per_channel)
    return output.to(input.dtype)
