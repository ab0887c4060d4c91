"""`rank_checkpoints.py STORED` saves on four ranks, and restores on four, three and two. The ranks are forked."""

import os
import sys
import traceback
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torchdata.stateful_dataloader import StatefulDataLoader

import torchferry as ferry
from torchferry import errors

STORED, WIDTH = Path(sys.argv[1]), 512


class Box(dict):
    def state_dict(self):
        return dict(self)

    def load_state_dict(self, state):
        if state.get("refuse"):
            raise ValueError("refused")
        self.update(state)


def filled(value, inputs=WIDTH, outputs=WIDTH):
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.constant_(layer.weight, value)
    return layer


def stage_of(rank, value):
    """Two stages of different shapes, each on two ranks, with one layer in common."""
    model = nn.ModuleDict({"common": filled(value), "own": filled(value * (2 + rank % 2), WIDTH + rank % 2)})
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)}


def stages_keep_their_own_and_replicas_are_stored_once(rank):
    saved, fresh = stage_of(rank, 1), stage_of(rank, 0)
    for parameter in saved["model"].parameters():
        parameter.grad = parameter.detach() + 10
    saved["optimizer"].step()
    path = ferry.Checkpoints("stages", **saved, **{f"only_{rank}": Box(rank=rank)}).save(1)
    assert ferry.Checkpoints("stages", **fresh, **{f"only_{rank}": (box := Box())}).restore() == 1
    for parameter, value in zip(fresh["model"].parameters(), (1, 2 + rank % 2), strict=True):
        assert (parameter == value).all() and (
            fresh["optimizer"].state[parameter]["momentum_buffer"] == value + 10
        ).all()
    layers = sum(file.stat().st_size for file in path.iterdir()) / (4 * WIDTH**2)
    assert box == {"rank": rank} and 6 < layers < 6.2
    with pytest.warns(errors.TorchferryWarning, match="one rank's part"):
        ferry.load(path / "rank-3.pt")


def sharded_stages_on_meshes_of_their_own(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "shard"))["shard"]
    for folder, value in (("meshes", 1 + rank // 2), ("replicated meshes", 5)):
        path = ferry.Checkpoints(folder, model=fully_shard(filled(value), mesh=mesh)).save(1)
        ferry.Checkpoints(folder, model=(fresh := fully_shard(filled(0), mesh=mesh))).restore()
        assert (fresh.weight.to_local() == value).all()
    assert sum(file.stat().st_size for file in (path / "shards").iterdir()) < 1.1 * 4 * WIDTH**2


def one_ranks_refusal_changes_no_rank(rank):
    ferry.Checkpoints("refusing", model=filled(1), box=Box(n=1, refuse=rank == 2)).save(1)
    model, box = filled(0), Box(n=0, refuse=False)
    with pytest.raises(errors.CheckpointMismatchError, match="refused"):
        ferry.Checkpoints("refusing", model=model, box=box).restore()
    assert not model.weight.any() and box["n"] == 0


def a_lost_lender_is_damage(rank):
    checkpoints = ferry.Checkpoints("lending", model=filled(rank % 2))
    checkpoints.save(1)
    path = checkpoints.save(2)
    if rank == 0:
        (path / "rank-1.pt").unlink()
    with pytest.warns(errors.TorchferryWarning, match="rank-1.pt: it is missing.*step 1"):
        assert checkpoints.restore() == 1


def data_parallel(rank):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    return {"model": model, "loader": Box(seen=rank), "noise": torch.Generator().manual_seed(min(rank, 2))}


def save_for_fewer_ranks(rank):
    parts = data_parallel(rank)
    parts["model"](torch.eye(2) * rank)  # the running statistics now differ
    assert ferry.Checkpoints("parallel", **parts).save(7).is_dir()
    ferry.Checkpoints("shards by hand", part=Box(weights=torch.full((2,), float(rank)))).save(1)


def what_cannot_be_divided_again_is_refused(rank):
    for folder, parts in (
        ("stages", stage_of(0, 0)),
        ("meshes", {"model": filled(0)}),
        ("shards by hand", {"part": Box()}),
    ):
        with pytest.raises(errors.CheckpointMismatchError, match="saved on 4 ranks.*Restore it on 4") as caught:
            ferry.Checkpoints(folder, **parts).restore()
        assert caught.value.keys == tuple(parts)


def replicas_resume_on_any_number(rank):
    parts = data_parallel(9)
    parts["noise"].manual_seed(99)
    with pytest.raises(errors.CheckpointMismatchError, match=r"its own 'loader'.*may_drop=\['loader'\]"):
        ferry.Checkpoints("parallel", **parts).restore()
    assert parts["loader"] == {"seen": 9}
    assert ferry.Checkpoints("parallel", **parts).restore(may_drop=["loader"]) == 7
    assert parts["loader"] == {"seen": 0} and parts["noise"].initial_seed() == rank
    ferry.Checkpoints("replicated meshes", model=(model := filled(0))).restore()
    assert (model.weight == 5).all()


def zero(kind=ZeroRedundancyOptimizer):
    """The state of three parameters is divided among the ranks."""
    model = nn.ModuleList(filled(0, 1, 300) for _ in range(3))
    optimizer = kind(model.parameters(), *[torch.optim.SGD] * (kind is ZeroRedundancyOptimizer), lr=1, momentum=0.5)
    return {"model": model, "optimizer": optimizer, "rate": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)}


def step_zero(model, optimizer, rate):
    for number, parameter in enumerate(model.parameters(), 1):
        parameter.grad = torch.full_like(parameter, number)
    optimizer.step()
    rate.step()
    return [-parameter[0].item() for parameter in model.parameters()]


def save_a_partitioned_optimizer(rank):
    step_zero(**(parts := zero()))
    ferry.Checkpoints("zero", **parts).save(1)
    with pytest.raises(errors.CheckpointMismatchError, match="divided among the ranks"):
        ferry.Checkpoints("zero", **zero(torch.optim.SGD)).restore()


def a_partitioned_optimizer_resumes(rank):
    ferry.Checkpoints("zero", **(parts := zero())).restore()
    assert step_zero(**parts) == [1.75, 3.5, 5.25]


def ranks_that_disagree_are_told(rank):
    with pytest.raises(errors.CheckpointError, match="cannot see the file that rank 1 wrote.*same folder"):
        ferry.Checkpoints(f"disk of {rank}", model=filled(0)).save(1)
    checkpoints = ferry.Checkpoints("steps", model=filled(0))
    with pytest.raises(ValueError if rank else errors.CheckpointError, match="not -1"):
        checkpoints.save(-rank)
    with pytest.raises(errors.CheckpointError, match=r"steps \[5, 6\]"):
        checkpoints.save(5 + rank)
    assert checkpoints.restore() == 0


def another_run_is_refused_and_going_back_is_not(rank):
    (first := ferry.Checkpoints("taken", model=filled(1))).save(9)
    with pytest.raises(errors.CheckpointConflictError, match="step-00000009"):
        ferry.Checkpoints("taken", model=filled(2)).save(1)
    first.save(3)
    assert ferry.Checkpoints("taken", model=filled(0)).restore() == 3


def a_loaders_position_is_not_divided_again(rank):
    loader = numbers()
    with pytest.raises(errors.CheckpointMismatchError, match="saved on 1 rank, each with its own 'loader'"):
        ferry.Checkpoints("position", loader=loader).restore()
    assert ferry.Checkpoints("position", loader=loader).restore(may_drop=["loader"]) == 1 and list(loader) == [0, 1]


def numbers():
    return StatefulDataLoader(range(2), batch_size=None)


def a_new_rank_shares_only_the_generators_that_it_shares_now(rank):
    own, shared = torch.Generator().manual_seed(rank), torch.Generator()
    ferry.Checkpoints("alone", own=own, shared=shared).restore()
    assert (own.initial_seed(), shared.initial_seed()) == (rank or 7, 7)


def stored_version_1(rank):
    model, noise = filled(0, 2, 1), torch.Generator()
    ferry.Checkpoints(STORED / "v1-ranks", model=model, noise=noise).restore()
    assert (model.weight == 3).all() and noise.initial_seed() == rank
    with pytest.warns(errors.TorchferryWarning, match="saved only rank 0's 'model'"):
        ferry.Checkpoints(STORED / "v1-ranks", model=filled(rank, 2, 1), noise=noise).restore()


def stored_version_2(rank):
    model, stage, noise = filled(0, WIDTH, 1), filled(0, 1, 1), torch.Generator()
    ferry.Checkpoints(STORED / "v2-ranks", model=model, stage=stage, noise=noise).restore()
    assert (model.weight == 3).all() and stage.weight.item() == 10 + rank and noise.initial_seed() == rank


def run_rank(rank, size, checks):
    try:
        dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store-{size}", rank=rank, world_size=size)
        warnings.simplefilter("error", errors.TorchferryWarning)
        for check in checks:
            check(rank)
            dist.barrier()
            if rank == 0:
                print(check.__name__, "passed", flush=True)
        dist.barrier()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # gloo's teardown can abort on a busy machine


def launch(size, *checks):
    children = [os.fork() or run_rank(rank, size, checks) for rank in range(size)]
    statuses = [os.waitpid(child, 0)[1] for child in children]
    if any(statuses):
        sys.exit(1)


torch.optim.SGD([torch.ones(1)]).zero_grad()  # its slow imports are then done once
launch(
    4,
    stages_keep_their_own_and_replicas_are_stored_once,
    sharded_stages_on_meshes_of_their_own,
    one_ranks_refusal_changes_no_rank,
    a_lost_lender_is_damage,
    save_for_fewer_ranks,
    save_a_partitioned_optimizer,
    a_partitioned_optimizer_resumes,
)
launch(3, what_cannot_be_divided_again_is_refused, replicas_resume_on_any_number, a_partitioned_optimizer_resumes)
ferry.Checkpoints("alone", **dict.fromkeys(("own", "shared"), torch.Generator().manual_seed(7))).save(1)
next(iter(started := numbers()))
ferry.Checkpoints("position", loader=started).save(1)
launch(
    2,
    stored_version_1,
    stored_version_2,
    ranks_that_disagree_are_told,
    another_run_is_refused_and_going_back_is_not,
    a_loaders_position_is_not_divided_again,
    a_new_rank_shares_only_the_generators_that_it_shares_now,
)
