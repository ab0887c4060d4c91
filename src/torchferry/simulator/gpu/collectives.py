"""torch.distributed's operators on the simulated GPU: gloo carries the tensors' memory, and NCCL's rules apply."""

from __future__ import annotations

import functools
import socket
from typing import Any

import torch
import torch.distributed as dist

from torchferry import _torch
from torchferry._patch.kernels import register_kernels
from torchferry._patch.ledger import Patches
from torchferry.simulator.consulting import schema_of
from torchferry.simulator.gpu.driver import Driver
from torchferry.simulator.gpu.host import on_host

_C10D: Any = _torch.C._distributed_c10d
_MESSAGES = ("c10d::send", "c10d::recv_", "c10d::recv_any_source_")
_BETWEEN_TWO_TENSORS = ("c10d::_allgather_base_", "c10d::_reduce_scatter_base_")
_NEED_CONTIGUOUS = ("c10d::allreduce_", "c10d::broadcast_", "c10d::reduce_", *_BETWEEN_TWO_TENSORS)


def install(patches: Patches, driver: Driver) -> None:
    operators = [name for name in _torch.operators_with("CUDA") if name.startswith("c10d::")]
    rules = _NcclRules(driver)
    kernels = {
        name: functools.partial(_carry, rules, name, _torch.kernel_of(name, "CUDA"))
        for name in operators
        if name not in ("c10d::barrier", "c10d::check_for_nan")
    }
    register_kernels(patches, "CUDA", kernels, with_keyset=True)


def _flat(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _flat(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _carry(rules: _NcclRules, operator: str, kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """torch's kernel finds the group's backend for CUDA, which is gloo, and hands it what it is given."""
    named = dict(zip((argument.name for argument in schema_of(operator)), args, strict=False))
    group = _C10D.ProcessGroup.unbox(named["process_group"])
    shown = on_host(args)
    if group.name() == "nccl":
        rules.check(operator, group, _flat(args))
        if operator in _BETWEEN_TWO_TENSORS:  # NCCL counts only elements, and gloo compares shapes
            shown[:2] = (tensor.as_strided([tensor.numel()], [1]) for tensor in shown[:2])
    result = kernel(keys, *shown, **kwargs)
    if operator in _MESSAGES:  # two ranks may each post a receive before their send
        return result
    _C10D.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    done: Any = torch.futures.Future()
    done.set_result(_flat(args[0]))
    work = _C10D._create_work_from_future(done).boxed()
    return (args[0], work) if isinstance(result, tuple) else work


class _NcclRules:
    """torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp"""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._connected: set[str] = set()

    def check(self, operator: str, group: Any, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            if not tensor.is_cuda:
                raise ValueError("Tensors must be CUDA and dense")
            if tensor.dtype is torch.int16:
                raise TypeError("Input tensor data type is not supported for NCCL process group: Short")
            layout = _torch.TORCH._prims_common.suggest_memory_format(tensor)
            if operator in _NEED_CONTIGUOUS and not tensor.is_contiguous(memory_format=layout):
                raise ValueError("Tensors must be contiguous")
        if operator not in _MESSAGES and group.group_name not in self._connected:
            self._connect(group, tensors[0].get_device())
            self._connected.add(group.group_name)

    def _connect(self, group: Any, index: int) -> None:
        """Each rank needs a GPU of its own."""
        store, rank = group.get_group_store(), group.rank()
        mine = f"{socket.gethostname()} {self._driver.visible()[index]}"
        store.set(f"torchferry/gpu/{rank}", mine)
        for other in range(group.size()):
            if other != rank and store.get(f"torchferry/gpu/{other}").decode() == mine:
                raise dist.DistBackendError(
                    "NCCL error: invalid usage\n"
                    "ncclInvalidUsage: This usually reflects invalid usage of NCCL library.\n"
                    f"Last error:\nDuplicate GPU detected : rank {rank} and rank {other} both on CUDA device {index}"
                )
