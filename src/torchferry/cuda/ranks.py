"""How many ranks a launcher starts for "every GPU", and each rank's share of the cores."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch

from torchferry import _container
from torchferry._patch.interceptor import Function, wrap_function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.cuda.target import Target
from torchferry.findings.rules import Rule

GPU_COUNT = Rule(
    "gpu-count",
    "ranks",
    "The script lists several GPUs, or starts a rank for each, and one device stands in for them all.",
    "`--gpus N` sets how many GPUs there are. Each rank holds its own copy of the model in this machine's memory.",
)
SHARED_CORES = Rule(
    "shared-cores",
    "substitute",
    "Ranks that would each have a GPU share this machine's cores.",
    "Set OMP_NUM_THREADS to choose another share.",
)

_THREADS = "OMP_NUM_THREADS"


def note_listed_gpus(target: Target) -> None:
    listed = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    if len(listed) > target.count():
        action = f"{target.count()} of the {len(listed)} GPUs listed is here; `--gpus {len(listed)}` shows all"
        target.log.record(GPU_COUNT, "CUDA_VISIBLE_DEVICES", action)


def install(patches: Patches, target: Target) -> None:
    cores = torch.get_num_threads()
    # torch counts the machine's cores. Under a container's quota, more threads than that only wait for each other.
    if (quota := _container.cores() or cores) < cores and not os.environ.keys() & {_THREADS, "MKL_NUM_THREADS"}:
        patches.on_undo(functools.partial(torch.set_num_threads, cores))
        torch.set_num_threads(cores := quota)

    def share_of(ranks: int, operator: str) -> int | None:
        """Return each rank's threads, or None if there is nothing to share or the user has chosen."""
        if ranks < 2 or _THREADS in os.environ or torch.get_num_threads() != cores:
            return None
        share = max(1, cores // ranks)
        target.log.record(SHARED_CORES, operator, f"{ranks} ranks share {cores} cores, with {share} each")
        return share

    def make_option(original: Function) -> Function:
        """Wrap the action that stores torchrun's options. torchrun itself is often `__main__`, and out of reach."""

        def store(action: Any, parser: Any, namespace: Any, value: Any, *args: Any, **kwargs: Any) -> None:
            if action.dest == "nproc_per_node":
                if value in ("gpu", "auto"):
                    said = f"started {target.count()} rank{'s' * (target.count() > 1)}; `--gpus N` starts N"
                    target.log.record(GPU_COUNT, f"torchrun --nproc_per_node={value}", said)
                    value = str(target.count())
                if value.isdecimal() and (share := share_of(int(value), "torchrun")):
                    os.environ[_THREADS] = str(share)
            original(action, parser, namespace, value, *args, **kwargs)

        return store

    def make_start(original: Function) -> Function:
        def start_processes(fn: Any, args: Any = (), nprocs: int = 1, *more: Any, **kwargs: Any) -> Any:
            if not (share := share_of(nprocs, "torch.multiprocessing.spawn")):
                return original(fn, args, nprocs, *more, **kwargs)
            return original(_WithThreads(fn, share), args, nprocs, *more, **kwargs)

        return start_processes

    def make_init(original: Function) -> Function:
        def init_process_group(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or torch.distributed.get_world_size())
            if share := share_of(ranks, "torch.distributed.init_process_group"):
                torch.set_num_threads(share)
            return result

        return init_process_group

    patches.when_imported(
        "torch.distributed.argparse_util", lambda module: wrap_method(patches, module.env, "__call__", make_option)
    )
    for owner in ("torch.multiprocessing", "torch.multiprocessing.spawn"):
        patches.when_imported(owner, lambda module: wrap_method(patches, module, "start_processes", make_start))
    wrap_function(patches, torch.distributed, "init_process_group", make_init)


class _WithThreads:
    def __init__(self, function: Function, threads: int) -> None:
        self.function, self.threads = function, threads

    def __call__(self, *args: Any) -> Any:
        torch.set_num_threads(self.threads)
        return self.function(*args)
