"""A backend of torch.distributed for a machine with no CUDA. Give `BACKEND` to `init_process_group`.

gloo sends only the CPU's tensors, so on a Mac it is handed copies of those on MPS.
"""

from typing import Any

import torch
import torch.distributed as dist

BACKEND = "gloo_mps" if torch.backends.mps.is_available() else "gloo"


class _Finished(dist.Work):
    def __init__(self, result: Any) -> None:
        super().__init__()
        self.future: Any = torch.futures.Future()
        self.future.set_result(result)

    def wait(self, timeout: Any = None) -> bool:
        return True

    def get_future(self) -> Any:
        return self.future


def _on_the_cpu(value: Any) -> Any:
    if isinstance(value, list):
        return [_on_the_cpu(each) for each in value]
    return value.cpu() if torch.is_tensor(value) else value


def _write_back(value: Any, copy: Any) -> None:
    if isinstance(value, list):
        for each, its_copy in zip(value, copy, strict=True):
            _write_back(each, its_copy)
    elif value is not copy:
        value.copy_(copy)


def _through_the_cpu(*names: str) -> Any:
    """Return a collective, given its names in torch's releases. Each leaves its result in its first argument."""

    @torch.no_grad()
    def collective(group: Any, *args: Any, **options: Any) -> _Finished:
        copies = _on_the_cpu(list(args))
        send = next(getattr(group.gloo, name) for name in names if hasattr(group.gloo, name))
        send(*copies, **options).wait()
        if not args:
            return _Finished([])
        _write_back(args[0], copies[0])
        return _Finished(args[0])

    return collective


class _Group(dist.ProcessGroup):
    def __init__(self, store: Any, rank: Any, size: int, timeout: Any) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self) -> str:
        return BACKEND

    allgather = _through_the_cpu("allgather")
    allreduce = _through_the_cpu("allreduce")
    barrier = _through_the_cpu("barrier")
    broadcast = _through_the_cpu("broadcast")
    gather = _through_the_cpu("gather")
    reduce = _through_the_cpu("reduce")
    reduce_scatter = _through_the_cpu("reduce_scatter")
    scatter = _through_the_cpu("scatter")
    all_gather_single = _allgather_base = _through_the_cpu("all_gather_single", "_allgather_base")
    reduce_scatter_single = _reduce_scatter_base = _through_the_cpu("reduce_scatter_single", "_reduce_scatter_base")


if BACKEND == "gloo_mps":
    dist.Backend.register_backend(BACKEND, _Group, devices=["cpu", "mps"])
