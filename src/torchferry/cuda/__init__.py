"""Redirecting CUDA to the device that is really here.

Under `check`, each request for CUDA is only reported and repaired. Under `run`, the script is also shown a whole CUDA
machine: `sides/` says which tensors are on its GPUs, and keeps that true through every operator.
Read `target.py` first.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from torchferry import devices
from torchferry._patch.ledger import Patches
from torchferry._patch.session import Part
from torchferry.cuda import graphs, integrations, memory, ranks, sides
from torchferry.cuda.api import compiler, extensions, hidden_mps, namespace, seeding, tooling
from torchferry.cuda.api.answers import Answers
from torchferry.cuda.distributed import data_parallel, process_groups
from torchferry.cuda.kernels.installing import Kernels
from torchferry.cuda.memory.guard import Guard, IdleGuard
from torchferry.cuda.precision import regions
from torchferry.cuda.sides import float64, following, gradients, optimizer_steps, saved_sides, scripted_calls, transfers
from torchferry.cuda.sides.float64_cost import Cost
from torchferry.cuda.sides.generators import Generators
from torchferry.cuda.target import Options, Target
from torchferry.cuda.tensors import (
    exported,
    legacy_types,
    loading,
    pinning,
    placement,
    shown_devices,
    tensor_queries,
    torchscript,
)
from torchferry.findings.log import Log

__all__ = ["redirect"]


def redirect(
    device: torch.device, options: Callable[[], Options], pretend: bool, say: Callable[[str, str], object]
) -> Part:
    """Return the part of a session that redirects to one device.

    `options` gives the settings in force at the time, and `say` prints a notice about a topic, once for the job.
    """

    def install(patches: Patches, log: Log) -> None:
        target = Target(device, log, options, pretend)
        generators, size = None, options().memory
        if target.pretend or (size and target.kind != "cuda"):
            kind = IdleGuard if options().is_estimating else Guard
            memory.install(patches, guard := kind(target.budget, functools.partial(say, "memory")))
            if target.pretend:
                keeper = None
                if target.kind == "mps" and options().float64 == "keep":
                    keeper = float64.install(patches, Cost(log, functools.partial(say, "float64")))
                generators = _show_a_cuda_machine(patches, target, guard, keeper)
            else:
                memory.guard_this_thread(patches, guard)
        elif size:
            memory.cap_cuda(patches, size)
        regions.install(patches, target, Kernels(patches, target))
        if target.redirects:
            answers = Answers(target, generators)
            namespace.install(patches, answers)
            graphs.install(patches, answers)
            for module in (placement, legacy_types, loading, process_groups, tooling, torchscript, extensions):
                module.install(patches, target)
        if target.pretend:
            for module in (pinning, data_parallel, ranks, hidden_mps, integrations, compiler):
                module.install(patches, target)

    redirects = options().gpus != 0 and device.type != "cuda"
    fixed = options().tensor_device, options().float64, redirects or (options().precision, options().memory)
    return Part("redirect", install, settings=(device, pretend, *fixed))


def _show_a_cuda_machine(patches: Patches, target: Target, guard: Guard, keeper: float64.Keeper | None) -> Generators:
    """Give tensors their sides, and each GPU its generator."""
    generators = Generators(target.device, lambda: target.view.machine == "cuda")
    follower = target.follower = following.install(patches, target.kind, generators.draw, guard)
    follower.keeper = keeper
    patches.on_undo(lambda: setattr(sides.current, "index", 0))
    gradients.install(patches, follower)
    transfers.install(patches, follower)
    scripted_calls.install(patches, follower)
    optimizer_steps.install(patches, follower, target.kind)
    saved_sides.install(patches, lambda: target.view.machine == "mps")
    exported.install(patches, target, follower)
    shown_devices.install(patches, target)
    tensor_queries.install(patches, target)
    seeding.install(patches, target, generators)
    patches.set(devices.pretended, "gpu", lambda: target.gpu(sides.current.index))
    patches.set(devices.pretended, "generators", lambda: generators.by_name(target.count()))
    return generators
