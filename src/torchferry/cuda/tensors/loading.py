"""Files that name a device: `torch.load`'s tags and `map_location`, exported programs and safetensors."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torchferry import _torch, tensors
from torchferry._patch import moves
from torchferry._patch.interceptor import Function, wrap_function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.cuda import sides
from torchferry.cuda.sides import float64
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

_plain_restore = torch.serialization.default_restore_location


class _OnASide:
    """An open safetensors file, or a slice in one, whose tensors are copied to a GPU as they are read."""

    def __init__(self, opened: Any, side: torch.device) -> None:
        self._opened, self._side = opened, side

    def __enter__(self) -> _OnASide:
        self._opened.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._opened.__exit__(*error)

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._opened[index].to(self._side)

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._opened, name)
        if name == "get_slice":
            return lambda *args, **kwargs: _OnASide(method(*args, **kwargs), self._side)
        return lambda *args, **kwargs: tensors.map_tensors(method(*args, **kwargs), lambda t: t.to(self._side))


def install(patches: Patches, target: Target) -> None:
    def restore_location(restore: Function, storage: Any, location: Any) -> Any:
        if isinstance(location, str) and location.startswith("cuda") and not target.pretend:
            target.log.record(CUDA_CHECKPOINT, "torch.load", f"cuda -> {target.device}")
            return restore(storage, str(target.device))
        real = target.redirect(location, "torch.load")
        restored, side = restore(storage, location if real is location else str(real)), sides.destination(real)
        return sides.mark_storage(side, restored) if side and sides.is_gpu(side) else restored

    def move_storage(storage: Any, device: Any) -> Any:
        side = sides.destination(device) or device
        if sides.of_storage(storage) is side or (storage.device == side and not target.pretend):
            return storage
        moved = storage.clone() if storage.device == side else _plain_restore(storage.cpu(), str(side))
        return sides.mark_storage(side, moved)

    def storage_cuda(storage: Any, device: Any = None, *args: Any, **kwargs: Any) -> Any:
        return move_storage(storage, target.redirect(moves.cuda_request(device), "Storage.cuda"))

    def make_storage_cpu(original: Function) -> Function:
        def cpu(storage: Any) -> Any:
            is_copied = sides.real_type(storage.device) == "cpu" and sides.is_gpu(sides.of_storage(storage))
            return move_storage(storage, sides.HOST) if is_copied else original(storage)

        return cpu

    def make_storage_to(original: Function) -> Function:
        def to(storage: Any, *, device: Any, **kwargs: Any) -> Any:
            real = target.redirect(device, "Storage.to")
            is_between_sides = target.pretend and sides.named_by(real)
            return move_storage(storage, real) if is_between_sides else original(storage, device=real, **kwargs)

        return to

    def make_storage_clone(original: Function) -> Function:
        return lambda storage: sides.mark_storage(sides.of_storage(storage), original(storage))

    def make_read_device(original: Function) -> Function:
        return lambda device: target.redirect(original(device), "torch.export.load")

    def patch_export(module: Any) -> None:
        wrap_method(patches, module, "deserialize_device", make_read_device)

    def patch_safetensors(module: Any) -> None:
        class Opener(type):
            @callsite.entry_point
            def __call__(cls, filename: Any, framework: str, device: Any = "cpu", *args: Any, **kwargs: Any) -> Any:
                real = target.redirect(device, "safetensors")
                side = float64.gpu_named_by(real) if target.pretend else None
                if side is None:
                    return opener(filename, framework, device if real is device else real.type, *args, **kwargs)
                return _OnASide(opener(filename, framework, "cpu", *args, **kwargs), side)

            def __instancecheck__(cls, value: Any) -> bool:
                return isinstance(value, opener | _OnASide)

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
    wrap_method(patches, storage_base, "clone", make_storage_clone)
    for reader in ("torch._export.serde.serialize", "torch.export.pt2_archive._package"):
        patches.when_imported(reader, patch_export)
    patches.when_imported("safetensors", patch_safetensors)
