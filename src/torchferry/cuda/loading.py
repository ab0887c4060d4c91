"""Files that name a device: `torch.load`'s tags and `map_location`, exported programs and safetensors."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torchferry import _torch
from torchferry._patch.interceptor import Function, wrap_function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.cuda import sides
from torchferry.cuda.target import Target
from torchferry.findings import callsite
from torchferry.findings.rules import Rule

CUDA_CHECKPOINT = Rule(
    "cuda-checkpoint",
    "cuda",
    "`torch.load` reads tensors that were saved on CUDA, and no `map_location` names a device that is here.",
    "Pass `map_location='cpu'`, or the device chosen at run time, to torch.load.",
    problem="RuntimeError: Attempting to deserialize object on a CUDA device but torch.cuda.is_available() is False",
)


def install(patches: Patches, target: Target) -> None:
    def restore_location(restore: Function, storage: Any, location: Any) -> Any:
        if isinstance(location, str) and location.startswith("cuda") and not target.pretend:
            target.log.record(CUDA_CHECKPOINT, "torch.load", f"cuda -> {target.device}")
            return restore(storage, str(target.device))
        real = target.redirect(location, "torch.load")
        restored = restore(storage, location if real is location else str(real))
        return sides.note_storage(sides.GPU, restored) if real is sides.GPU else restored

    def move_storage(storage: Any, device: Any) -> Any:
        if not (sides.is_side(device) and storage.device == device):
            return (
                storage
                if storage.device == device
                else torch.serialization.default_restore_location(storage.cpu(), str(device))
            )
        return storage if sides.of_storage(storage) is device else sides.note_storage(device, storage.clone())

    def storage_cuda(storage: Any, *args: Any, **kwargs: Any) -> Any:
        return move_storage(storage, target.redirect("cuda", "Storage.cuda"))

    def make_storage_cpu(original: Function) -> Function:
        def cpu(storage: Any) -> Any:
            is_on_gpu = (
                target.device is sides.GPU and storage.device == sides.GPU and sides.of_storage(storage) is sides.GPU
            )
            return move_storage(storage, sides.HOST) if is_on_gpu else original(storage)

        return cpu

    def make_storage_to(original: Function) -> Function:
        def to(storage: Any, *, device: Any, **kwargs: Any) -> Any:
            real = target.redirect(device, "Storage.to")
            return move_storage(storage, real) if real is sides.GPU else original(storage, device=real, **kwargs)

        return to

    def make_read_device(original: Function) -> Function:
        return lambda device: target.redirect(original(device), "torch.export.load")

    def patch_export(module: Any) -> None:
        wrap_method(patches, module, "deserialize_device", make_read_device)

    def patch_safetensors(module: Any) -> None:
        class Opener(type):
            @callsite.entry_point
            def __call__(cls, filename: Any, framework: str, device: Any = "cpu", *args: Any, **kwargs: Any) -> Any:
                real = target.redirect(device, "safetensors")
                return opener(filename, framework, device if real is device else real.type, *args, **kwargs)

            def __instancecheck__(cls, value: Any) -> bool:
                return isinstance(value, opener)

        opener = module.safe_open
        stand_in = Opener("safe_open", (), {})
        patches.set(module, "safe_open", stand_in)
        patches.when_imported("safetensors.torch", lambda user: patches.set(user, "safe_open", stand_in))

    wrap_function(
        patches,
        torch.serialization,
        "default_restore_location",
        lambda original: functools.partial(restore_location, original),
    )
    storage_base = _torch.TORCH.storage._StorageBase
    wrap_method(patches, storage_base, "cuda", lambda _: storage_cuda)
    wrap_method(patches, storage_base, "cpu", make_storage_cpu)
    wrap_method(patches, storage_base, "to", make_storage_to)
    for reader in ("torch._export.serde.serialize", "torch.export.pt2_archive._package"):
        patches.when_imported(reader, patch_export)
    patches.when_imported("safetensors", patch_safetensors)
