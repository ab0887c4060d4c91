"""Which of a machine's GPUs belongs to this process."""

from __future__ import annotations

import os

import torch

from torchferry import _torch
from torchferry.devices.base import Backend

# As torchrun, Open MPI, MPICH and MVAPICH set them.
_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK")


def own_index(backend: Backend) -> int | None:
    """Return the index of this process's GPU: the current one, or else its rank's. None if any will do."""
    if (count := backend.count()) < 2:  # as where a launcher shows each rank a single GPU
        return None
    if backend.module.is_initialized() and (current := backend.module.current_device()):
        return current
    ranks = [int(value) for name in _LOCAL_RANKS if (value := os.environ.get(name, "")).isdecimal()]
    if not ranks and int(os.environ.get("SLURM_LOCALID", "0") or 0):  # 0 also in a job that spawns its own ranks
        ranks = [int(os.environ["SLURM_LOCALID"])]
    if not ranks and _torch.is_distributed():  # as under torch.multiprocessing.spawn
        ranks = [torch.distributed.get_rank()]
    return ranks[0] % count if ranks else None
