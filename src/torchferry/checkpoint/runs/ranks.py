"""Agreement between the ranks of torch.distributed. Without it there is one rank."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torchferry import _torch, errors
from torchferry.errors import CheckpointError, DamagedCheckpointError, TorchferryError

T = TypeVar("T")


def rank_and_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if _torch.is_distributed() else (0, 1)


def on_own_gpu(objects: Iterable[Any]) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which the current GPU is one that this rank's modules use."""
    # NCCL exchanges objects through the current GPU, which is the first on every rank unless the program set it.
    if rank_and_size()[1] > 1 and torch.cuda.is_initialized():
        modules = [obj for obj in objects if isinstance(obj, torch.nn.Module)]
        used = {parameter.device.index for module in modules for parameter in module.parameters() if parameter.is_cuda}
        if used and torch.cuda.current_device() not in used:
            return torch.cuda.device(min(used))
    return contextlib.nullcontext()


def gathered(value: T) -> list[T]:
    """Return every rank's value, in the order of the ranks."""
    values = [value] * rank_and_size()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def together(step: Callable[[], T]) -> T:
    """Run a step on every rank. If it fails on one it fails on all, so that none is left waiting."""
    try:
        result = step()
    except Exception as error:
        kind = getattr(errors, type(error).__name__, CheckpointError)
        attributes = vars(error) if isinstance(error, TorchferryError) else {}
        facts = {name: value for name, value in attributes.items() if hasattr(kind, name)}
        first = _first_of(gathered((kind, str(error), facts)))
        if first is None or type(first) is kind:
            raise
        raise first from error
    if failure := _first_of(gathered(None)):
        raise failure
    return result


def _first_of(failures: list[Any]) -> Exception | None:
    """Return the error to raise for the ranks' failures, or None if there are none."""
    # Damage comes last: callers recover from it, which they must not do while another rank has a worse error.
    found = [
        failure[0](f"on rank {rank}: {failure[1]}", **failure[2]) for rank, failure in enumerate(failures) if failure
    ]
    return min(found, key=lambda error: isinstance(error, DamagedCheckpointError), default=None)
