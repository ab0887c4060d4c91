"""On the CPU, noting as the host's the tensors that come from numpy, files, workers and the legacy constructors."""

from __future__ import annotations

from typing import Any

import torch

from torchferry._patch.interceptor import Function, Stage, wrap_function, wrap_method
from torchferry._patch.ledger import Patches
from torchferry.cuda import constructors, sides
from torchferry.cuda.legacy_types import TYPE_NAMES
from torchferry.cuda.target import Target
from torchferry.tensors import nests


def install(patches: Patches, target: Target) -> None:
    if target.device is not sides.GPU:
        return

    def on_host(tensor: torch.Tensor) -> torch.Tensor:
        if target.was_used and target.guesses:
            target.guesses.follow_if_new()
            sides.inherit(tensor, [])
        return tensor

    def make_reader(original: Function) -> Function:
        return lambda *args, **kwargs: on_host(original(*args, **kwargs))

    def make_next_batch(original: Function) -> Function:
        def next_batch(loader: Any) -> Any:
            batch = original(loader)
            for _, leaf in nests.leaves(batch) if target.was_used else ():
                if isinstance(leaf, torch.Tensor):
                    sides.inherit(leaf, [])
            return batch

        return next_batch

    def make_init(original: Function) -> Function:
        def init(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> None:
            if type(tensor) is torch.Tensor and not (args and isinstance(args[0], torch.Tensor)):
                on_host(tensor)
            original(tensor)

        return init

    def build(construct: Function, *args: Any, **kwargs: Any) -> torch.Tensor:
        tensor = construct(*args, **kwargs)
        return tensor if args and isinstance(args[0], torch.Tensor) else on_host(tensor)

    def patch_constructors() -> None:
        wrap_method(patches, torch.Tensor, "__init__", make_init)
        for name in TYPE_NAMES:
            constructors.wrap_constructor(patches, getattr(torch, name), build)

    def make_load_file(original: Function) -> Function:
        def load_file(filename: Any, device: Any = "cpu", *args: Any, **kwargs: Any) -> Any:
            tensors = original(filename, device, *args, **kwargs)
            if target.was_used and target.caller_sees_cuda():
                for tensor in tensors.values():
                    sides.note(sides.HOST if str(device) == "cpu" and device is not sides.GPU else sides.GPU, tensor)
            return tensors

        return load_file

    patches.when_imported("safetensors.torch", lambda module: wrap_method(patches, module, "load_file", make_load_file))
    for name in ("from_numpy", "frombuffer"):
        wrap_function(patches, torch, name, make_reader)
    wrap_method(patches, torch.Tensor, "pin_memory", make_reader, Stage.REDIRECT)
    wrap_function(patches, torch.serialization, "_get_restore_location", _make_restoring)
    wrap_method(patches, torch.utils.data.dataloader._MultiProcessingDataLoaderIter, "_next_data", make_next_batch)
    target.on_first_use.append(patch_constructors)


def _make_restoring(original: Function) -> Function:
    """Without a `map_location` the side stays unknown, since a file names the CPU for both."""

    def get_restore_location(place: Any) -> Function:
        restore = original(place)
        side = sides.HOST if callable(place) or sides.is_literally_cpu(place) else place

        def restore_location(storage: Any, location: str) -> Any:
            restored = restore(storage, location)
            if side is not sides.HOST and side is not sides.GPU:
                getattr(restored, "_untyped_storage", restored)._torchferry_is_loaded = True
                return restored
            is_new = restored.device == side and sides.of_storage(restored) is sides.UNKNOWN
            return sides.note_storage(side, restored) if is_new else restored

        return restore_location

    return get_restore_location
