"""Collectives on MPS tensors, staged through the CPU, whose memory alone gloo moves. DDP, DTensor and FSDP follow."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from torchferry import _torch
from torchferry._patch import interceptor
from torchferry._patch.conditions import Releases, When
from torchferry._patch.interceptor import Function
from torchferry._patch.kernels import register_kernels
from torchferry._patch.ledger import Patches
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes import on_cpu
from torchferry.fixes.definition import fix
from torchferry.fixes.distributed import sharding
from torchferry.tensors import nests

# Each operator leaves its result in its first argument, except these, which have none.
_WITHOUT_RESULT = ("c10d::send", "c10d::barrier", "c10d::monitored_barrier_", "c10d::check_for_nan")


GLOO = Rule(
    "gloo",
    "fallback",
    "gloo collectives, DDP and FSDP work on MPS tensors, by way of the CPU.",
    "Communicate CPU tensors, or skip distributed training when there is one device.",
    "went through the CPU: gloo cannot send MPS memory",
)


@fix(
    GLOO,
    sharding.SHARDING_MEMORY,
    when=When("mps", torch=Releases("2.4")),
    issue=160732,
    verified="simulator",
    reproducer="""
    torch.distributed.init_process_group('gloo', store=torch.distributed.HashStore(), rank=0, world_size=1)
    torch.distributed.all_reduce(torch.ones(2, device='mps'))
    torch.distributed.destroy_process_group()
    """,
)
def install(patches: Patches, log: Log) -> None:
    if not (torch.backends.mps.is_available() and dist.is_available()):
        return

    def cover(namespace: str, make_kernel: Function) -> None:
        missing = _torch.operators_with("CPU") - _torch.operators_with("MPS")
        register_kernels(patches, "MPS", {name: make_kernel(name) for name in missing if name.startswith(namespace)})

    cover("c10d::", lambda name: _staged(name, log))
    patches.when_imported("torch.distributed.fsdp", lambda _: cover("fsdp::", _as_for_cpu))
    interceptor.wrap_method(patches, dist.ProcessGroup, "_register_backend", _make_register)
    sharding.install(patches, log)


def _as_for_cpu(name: str) -> Function:
    """Return a kernel that calls the CPU's. FSDP2's operators suit any device, but are not registered for MPS."""
    cpu = _torch.C.DispatchKeySet(_torch.C.DispatchKey.CPU)
    return lambda *args, **kwargs: _torch.find_operator(name).redispatch(cpu, *args, **kwargs)


def _staged(name: str, log: Log) -> Function:
    """Return a kernel that runs a collective on CPU copies, and writes its result back."""
    problem = f"NotImplementedError: The operator '{name}' is not currently implemented for the MPS device."

    def kernel(*args: Any, **kwargs: Any) -> Any:
        log.record(GLOO, name, problem=problem)
        staging = on_cpu.Staging()
        with torch.no_grad():
            result = _torch.find_operator(name)(*staging.to_host(args), **kwargs)
        if name in _WITHOUT_RESULT:
            return result
        work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)

        def finish() -> None:
            work.wait()
            with torch.no_grad():
                staging.write_back(args[0])

        if name.startswith("c10d::recv"):
            return _receiving(work, finish).boxed()
        finish()
        done: torch.futures.Future[Any] = torch.futures.Future()
        done.set_result([tensor for _, tensor in nests.leaves(args[0])])
        finished = _torch.C._distributed_c10d._create_work_from_future(done).boxed()
        return (args[0], finished) if isinstance(result, tuple) else finished

    return kernel


_unfinished: set[Any] = set()  # C++ does not keep the Python half of a Work alive


def _receiving(work: Any, finish: Function) -> Any:
    """Return a `Work` that calls `finish` when it is first waited for."""
    # Waiting at once would deadlock two ranks that each post a receive before their send.

    class Receiving(dist.Work):
        def wait(self, timeout: Any = None) -> bool:
            if self in _unfinished:
                finish()
                _unfinished.remove(self)
            return True

    receiving = Receiving()
    _unfinished.add(receiving)
    return receiving


def _make_register(original: Function) -> Function:
    def register(group: Any, device: torch.device, kind: Any, backend: Any = None) -> None:
        serves_both = kind == dist.ProcessGroup.BackendType.GLOO and device.type in ("cpu", "mps")
        for served in (torch.device("cpu"), torch.device("mps")) if serves_both else (device,):
            original(group, served, kind, backend)

    return register
