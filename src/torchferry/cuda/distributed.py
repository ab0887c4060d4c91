"""nccl becomes the real device's backend, and the data-parallel wrappers work without GPU indices."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

import torch
import torch.distributed as dist

from torchferry import _torch
from torchferry._patch.interceptor import Function, wrap_function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.cuda import collectives, data_parallel, sync_batch_norm
from torchferry.cuda.namespace import answer_own_code
from torchferry.cuda.target import Target
from torchferry.findings.rules import Rule

NCCL = Rule(
    "nccl",
    "cuda",
    "A process group asks for nccl, which needs CUDA, and gets the real device's backend.",
    "Use 'nccl' only `if torch.cuda.is_available()`, and 'gloo' otherwise.",
    problem="RuntimeError: Distributed package doesn't have NCCL built in",
)
FSDP_DEVICE = Rule(
    "fsdp-device",
    "substitute",
    "FullyShardedDataParallel would look for a GPU, and is given the real device.",
    "Pass the device chosen at run time as `device_id`.",
)


def install(patches: Patches, target: Target) -> None:
    if target.pretend:
        data_parallel.install(patches, target)
    if not dist.is_available():
        return
    for owner in (dist, dist.distributed_c10d):
        for name in ("init_process_group", "new_group", "barrier"):
            wrap_function(patches, owner, name, functools.partial(_without_cuda, target, name))
    answer_own_code(patches, target, dist, "is_nccl_available", lambda: True)
    collectives.install(patches)
    _patch_ddp(patches, target)
    sync_batch_norm.install(patches, target)
    patches.when_imported("torch.distributed.device_mesh", functools.partial(_patch_meshes, patches, target))
    patches.when_imported("torch.distributed.fsdp", functools.partial(_patch_fsdp1, patches, target))


def _without_cuda(target: Target, name: str, original: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(original).bind(*args, **kwargs)
        given = bound.arguments
        if "nccl" in str(given.get("backend")).lower():
            given["backend"] = target.capabilities.distributed_backend or "gloo"
            given.pop("pg_options", None)
            target.log.record(NCCL, f"torch.distributed.{name}", f"nccl -> {given['backend']}")
        given.pop("device_id", None)
        given.pop("device_ids", None)
        return original(*bound.args, **bound.kwargs)

    return call


def _patch_ddp(patches: Patches, target: Target) -> None:
    def make_init(original: Function) -> Function:
        def init(
            ddp: Any, module: Any, device_ids: Any = None, output_device: Any = None, *args: Any, **kwargs: Any
        ) -> None:
            if device_ids:
                target.log.record(
                    data_parallel.DATA_PARALLEL,
                    "DistributedDataParallel(device_ids)",
                    f"{device_ids} -> {target.device}",
                )
            original(ddp, module, None, None, *args, **kwargs)
            ddp._moves_inputs = bool(device_ids)

        return init

    def make_forward(original: Function) -> Function:
        def forward(ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
            if getattr(ddp, "_moves_inputs", False):
                args, kwargs = data_parallel.on_target(target, (args, kwargs))
            return original(ddp, *args, **kwargs)

        return forward

    wrap_method(patches, torch.nn.parallel.DistributedDataParallel, "__init__", make_init)
    wrap_method(patches, torch.nn.parallel.DistributedDataParallel, "forward", make_forward)


def _patch_meshes(patches: Patches, target: Target, module: Any) -> None:
    def real_type(device_type: str) -> str:
        real = target.redirect(device_type, "DeviceMesh")
        return real if isinstance(real, str) else real.type

    def make_init(original: Function) -> Function:
        return lambda self, device_type, *args, **kwargs: original(self, real_type(device_type), *args, **kwargs)

    def make_function(original: Function) -> Function:
        return lambda device_type, *args, **kwargs: original(real_type(device_type), *args, **kwargs)

    wrap_method(patches, module.DeviceMesh, "__init__", make_init)
    wrap_function(patches, module, "init_device_mesh", make_function)
    wrap_function(patches, _torch.TORCH.distributed, "init_device_mesh", make_function)


def _patch_fsdp1(patches: Patches, target: Target, module: Any) -> None:
    def make(original: Function) -> Function:
        def init(*args: Any, **kwargs: Any) -> None:
            signature = inspect.signature(original)
            if "ignored_parameters" in kwargs and "ignored_parameters" not in signature.parameters:
                kwargs["ignored_states"] = kwargs.pop("ignored_parameters")  # as older Accelerate still calls it
            bound = signature.bind(*args, **kwargs)
            bound.arguments["device_id"] = target.device
            target.log.record(FSDP_DEVICE, "FullyShardedDataParallel", f"shards on {target.device}")
            original(*bound.args, **bound.kwargs)

        return init

    wrap_method(patches, module.FullyShardedDataParallel, "__init__", make)
    # It refuses to broadcast CPU parameters, which only nccl is unable to do.
    checks = sys.modules.get(f"{module.__name__}._init_utils")
    wrap_method(patches, checks, "_check_module_states_for_sync_module_states", lambda _: lambda states: None)
    stream = getattr(getattr(torch, "cpu", None), "Stream", None)
    if stream and not hasattr(stream, "synchronize"):
        patches.set(stream, "synchronize", lambda self: None)  # called when parameters are offloaded
