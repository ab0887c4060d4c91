"""The `nccl` backend of torch.distributed: gloo, registered for CUDA tensors alone. See collectives.py too."""

from __future__ import annotations

from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch

from torchferry._patch.ledger import Patches

_C10D: Any = vars(torch._C)["_distributed_c10d"]
_TIMEOUT = timedelta(minutes=10)


class ProcessGroupNCCL(_C10D.ProcessGroupGloo):  # type: ignore[misc]
    class Options:
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream, self._timeout = is_high_priority_stream, _TIMEOUT
            self.config = SimpleNamespace()

    def __init__(self, store: Any, rank: int, size: int, options: Any = None) -> None:
        if not torch.cuda.device_count():
            raise ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!")
        super().__init__(store, rank, size, timeout=getattr(options, "_timeout", options) or _TIMEOUT)
        self.options.global_ranks_in_group = getattr(options, "global_ranks_in_group", [])
        self.options.group_name = getattr(options, "group_name", "")


def install(patches: Patches) -> None:
    patches.set(_C10D, "ProcessGroupNCCL", ProcessGroupNCCL)
    patches.set(_C10D, "_DEFAULT_PG_NCCL_TIMEOUT", _TIMEOUT)
    # `split_group` copies its parent's options, which only NCCL's allow.
    patches.set(_C10D.ProcessGroupGloo._Options, "__deepcopy__", lambda options, memo: None)
    patches.wrap(_C10D.ProcessGroup, "allgather", _make_uneven_gather)

    def patch_groups(module: Any) -> None:
        # NCCL makes a new group by splitting the first. gloo connects it afresh.
        patches.set(module, "_get_split_source", lambda *_: None)
        # From torch 2.16, "nccl" names a second implementation by default.
        patches.wrap(module, "_create_nccl2_process_group", lambda _: module._create_nccl_process_group)

    patches.when_imported("torch.distributed.distributed_c10d", patch_groups)


def _make_uneven_gather(original: Any) -> Any:
    """Let `allgather` take tensors of different sizes by broadcasting each, as NCCL does."""

    def allgather(group: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        is_nested = isinstance(inputs, list) and group.name() == "nccl"
        if not is_nested or len({output.shape for output in outputs[0]}) < 2:
            return original(group, outputs, inputs, *args, **kwargs)
        outputs[0][group.rank()].detach().copy_(inputs[0].detach())
        return [group.broadcast(output, rank) for rank, output in enumerate(outputs[0])][-1]

    return allgather
