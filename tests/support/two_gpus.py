"""Run by torchrun with two ranks, each on a GPU of its own."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.testing import assert_close

import torchferry

rank = int(os.environ["LOCAL_RANK"])
dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
device = torchferry.device()
assert device == torch.device("cuda", rank) and dist.get_backend() == "nccl"

with pytest.raises(dist.DistBackendError, match="Duplicate GPU detected"):
    dist.all_reduce(torch.ones(1, device="cuda:0"), group=dist.new_group())
stage = nn.Linear(1, 1, device=device)
checkpoints, bias = torchferry.Checkpoints("stages", stage=stage), nn.init.constant_(stage.bias, rank)
checkpoints.save(1)  # before set_device, which the objects that it exchanges would need
nn.init.constant_(bias, 9)
assert (checkpoints.restore(), bias.item(), torch.cuda.current_device()) == (1, rank, 0)
torch.cuda.set_device(rank)
with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
    dist.all_reduce(torch.ones(1))
with pytest.raises(ValueError, match="Tensors must be contiguous"):
    dist.all_reduce(torch.ones(2, 3, device=device).t())

mine = torch.full((2,), rank + 1.0, device=device)
(mean,) = dist.all_reduce(mine.clone(), dist.ReduceOp.AVG, async_op=True).get_future().wait()
assert (mean.device, mean.tolist()) == (device, [1.5, 1.5])
dist.all_gather_into_tensor(stacked := torch.empty(2, 2, device=device), mine)
dist.reduce_scatter_tensor(part := torch.empty(2, device=device), stacked)
dist.all_to_all(swapped := list(torch.empty(2, 1, device=device)), list(mine.view(2, 1)))
assert (stacked.tolist(), part.tolist(), swapped) == ([[1, 1], [2, 2]], [2 * rank + 2] * 2, [1, 2])
messages = dist.P2POp(dist.irecv, part, 1 - rank), dist.P2POp(dist.isend, mine, 1 - rank)
for work in dist.batch_isend_irecv(list(messages)):
    work.wait()
dist.all_gather_object(ranks := [None, None], rank)
dist.all_reduce(mine, group=dist.new_group(backend="gloo"))
assert (part.tolist(), ranks, mine.tolist()) == ([2 - rank] * 2, [0, 1], [3, 3])
dist.barrier()
dist.all_gather(uneven := [mine.new_empty(1), mine.new_empty(2)], mine[: rank + 1])
dist.all_gather(narrow := list(mine.new_empty(2, 2, dtype=torch.float8_e5m2)), mine.to(torch.float8_e5m2))
assert [each.tolist() for each in (*uneven, narrow[1 - rank].float())] == [[3], [3, 3], [3, 3]]
with pytest.raises(ValueError, match="Cannot use ReduceOp.BOR with NCCL"):
    dist.all_reduce(mine.int(), dist.ReduceOp.BOR)
mesh = init_device_mesh("cuda", (2, 1))
for axis in range(2):
    dist.all_reduce(mine, group=mesh.get_group(axis))
assert mine.tolist() == [6, 6]


def trained(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(batch).sin().mean().backward()
        optimizer.step()
    return model.eval()(x)


def with_hook(model):
    model.register_comm_hook(None, fp16_compress_hook)
    return model


torch.manual_seed(0)
x = torch.randn(8, 4).to(device)
start = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).to(device)
expected = trained(copy.deepcopy(start), x)
for wrap in (
    lambda model: nn.parallel.DistributedDataParallel(model, device_ids=[rank], find_unused_parameters=True),
    lambda model: with_hook(nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)),
    FullyShardedDataParallel,
    fully_shard,
):
    model = wrap(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(start)))
    assert_close(trained(model, x.chunk(2)[rank]), expected, atol=1e-3, rtol=1e-3)
dist.destroy_process_group()
print("rank", rank, "is done")
