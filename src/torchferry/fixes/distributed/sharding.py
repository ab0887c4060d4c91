"""FSDP on MPS, which has no streams and cannot resize a storage. It is part of the `gloo` fix."""

from __future__ import annotations

import sys
from types import SimpleNamespace
from typing import Any

import torch

from torchferry._patch.interceptor import Function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry._substitutes.streams import Queue
from torchferry.findings.log import Log
from torchferry.findings.rules import Rule
from torchferry.fixes.on_cpu import MPS, is_on_mps

SHARDING_MEMORY = Rule(
    "sharding-memory",
    "unsupported",
    "MPS cannot free a storage in place, so sharded training keeps the parameters that it has gathered.",
    "Shard only on CUDA.",
    "gathered parameters stay in memory",
    "RuntimeError: UntypedStorage.resize_: got unexpected device type mps",
)


def install(patches: Patches, log: Log) -> None:
    handle = _device_handle()

    def make_lookup(original: Function) -> Function:
        return lambda device_type="cuda": handle if device_type == "mps" else original(device_type)

    def make_init(original: Function) -> Function:
        return lambda self, device, backend=None: original(self, device, handle if device.type == "mps" else backend)

    def make_free(original: Function) -> Function:
        return lambda tensor: log.record(SHARDING_MEMORY, "fully_shard") if is_on_mps(tensor) else original(tensor)

    def make_is_supported(original: Function) -> Function:
        return lambda tensor: is_on_mps(tensor) or original(tensor)

    for name, module in list(sys.modules.items()):
        if name.startswith("torch.distributed") and "_get_device_handle" in vars(module):
            wrap_method(patches, module, "_get_device_handle", make_lookup)
    in_fsdp: dict[str, Function] = {
        "_fully_shard._fsdp_param": lambda module: wrap_method(patches, module, "free_storage", make_free),
        "_common_utils": lambda module: wrap_method(patches, module._FSDPDeviceHandle, "__init__", make_init),
        "_flat_param": lambda module: _pretend_to_free(patches, log, module),
        "sharded_grad_scaler": lambda module: wrap_method(patches, module, "_is_supported_device", make_is_supported),
    }
    for name, patch in in_fsdp.items():
        patches.when_imported(f"torch.distributed.fsdp.{name}", patch)


def _device_handle() -> Any:
    """Return a stand-in for `torch.mps` that has `torch.cuda`'s streams, as device meshes and FSDP expect."""
    queue = Queue(MPS)
    return SimpleNamespace(
        **{name: getattr(queue, name) for name in ("Stream", "Event", "current_stream", "stream", "synchronize")},
        current_device=lambda: 0,
        set_device=lambda device: None,
        device_count=lambda: 1,
        is_available=lambda: True,
        is_initialized=lambda: True,
    )


def _is_freed(storage: Any) -> bool:
    return getattr(storage, "_counts_as_freed", False)


def _pretend_to_free(patches: Patches, log: Log, flat_param: Any) -> None:
    """Keep the MPS storages that FSDP1 frees, but make them seem empty, or it would not gather into them again."""

    def make_resize(original: Function) -> Function:
        def resize(typed: Any, size: int) -> None:
            storage = typed._untyped_storage
            if storage.device.type != "mps" or size * typed._element_size() not in (0, storage.nbytes()):
                return original(typed, size)
            if size == 0:
                log.record(SHARDING_MEMORY, "FullyShardedDataParallel")
            storage._counts_as_freed = size == 0
            return None

        return resize

    def make_size(original: Function) -> Function:
        return lambda typed: 0 if _is_freed(typed._untyped_storage) else original(typed)

    def make_has_size(original: Function) -> Function:
        return lambda tensor, size: size == 0 if _is_freed(tensor.untyped_storage()) else original(tensor, size)

    def make_is_allocated(original: Function) -> Function:
        return lambda tensor: not _is_freed(tensor.untyped_storage()) and original(tensor)

    wrap_method(patches, torch.TypedStorage, "_resize_", make_resize)
    wrap_method(patches, torch.TypedStorage, "_size", make_size)
    wrap_method(patches, flat_param, "_same_storage_size", make_has_size)
    wrap_method(patches, flat_param, "_storage_size_allocated", make_is_allocated)
