"""Files that name a device: `torch.load`'s tags and `map_location`, TorchScript archives and safetensors."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torchferry import _torch
from torchferry._patch.interceptor import Function, wrap_function, wrap_method
from torchferry._patch.ledger import Patches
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
        return restore(storage, location if real is location else str(real))

    def storage_cuda(storage: Any, *args: Any, **kwargs: Any) -> Any:
        real = target.redirect("cuda", "Storage.cuda")
        return (
            storage
            if storage.device == real
            else torch.serialization.default_restore_location(storage.cpu(), str(real))
        )

    def make_storage_to(original: Function) -> Function:
        def to(storage: Any, *, device: Any, **kwargs: Any) -> Any:
            return original(storage, device=target.redirect(device, "Storage.to"), **kwargs)

        return to

    def make_jit_load(original: Function) -> Function:
        def load(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
            start = f.tell() if hasattr(f, "tell") else None
            try:
                return original(f, target.redirect(map_location, "torch.jit.load"), *args, **kwargs)
            except RuntimeError as error:
                # The tags are read in C++, so failing is the only way to learn of them.
                if map_location is not None or not any(kind in str(error).lower() for kind in target.absent_types):
                    raise
            if start is not None:
                f.seek(start)
            return original(f, target.redirect("cuda", "torch.jit.load"), *args, **kwargs)

        return load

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
    wrap_method(patches, storage_base, "to", make_storage_to)
    wrap_function(patches, torch.jit, "load", make_jit_load)
    patches.when_imported("safetensors", patch_safetensors)
