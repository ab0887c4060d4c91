"""Reporting MPS absent: to a script that sees CUDA, and to all on a Mac that is told to use another device."""

from __future__ import annotations

import sys
from typing import Any

import torch

from torchferry._patch.interceptor import Function, wrap_function
from torchferry._patch.ledger import Patches
from torchferry.cuda.target import Target
from torchferry.findings import callsite

# Libraries that remember their first answer: a module, and the path to the cached function in it.
_CACHED_ANSWERS = {
    "transformers.utils.import_utils": "is_torch_mps_available is_torch_bf16_gpu_available",
    "diffusers.utils.torch_utils": "get_device",
    "lightning.fabric.accelerators.mps": "MPSAccelerator.is_available",
    "lightning_fabric.accelerators.mps": "MPSAccelerator.is_available",
}


def install(patches: Patches, target: Target) -> None:
    if not torch.backends.mps.is_available():
        return
    if target.kind != "mps":
        _forget_cached_answers()
        patches.on_undo(_forget_cached_answers)
        patches.when_imported("torch.utils.checkpoint", lambda module: _forget_default_device_type(patches, module))
    _answer(patches, target, torch.backends.mps, "is_available", False)
    _answer(patches, target, torch.backends.mps, "is_built", False)
    if hasattr(torch, "mps"):  # torch.accelerator asks these
        _answer(patches, target, torch.mps, "is_available", False)
        _answer(patches, target, torch.mps, "device_count", 0)


def _answer(patches: Patches, target: Target, owner: Any, name: str, absent: object) -> None:
    def make(original: Function) -> Function:
        def ask() -> Any:
            frame = callsite.caller()
            if target.kind == "mps":
                is_hidden = callsite.is_own(frame) and target.view.settle_on("mps") == "cuda"
            else:  # torchferry needs the truth, since a nested activation may choose MPS
                is_hidden = not (frame and frame.f_code.co_filename.startswith(callsite.PACKAGE_FOLDER))
            return absent if is_hidden else original()

        return ask

    wrap_function(patches, owner, name, make)


def _forget_cached_answers() -> None:
    for module, paths in _CACHED_ANSWERS.items():
        for path in paths.split():
            function: Any = sys.modules.get(module)
            for name in path.split("."):
                function = getattr(function, name, None)
            if hasattr(function, "cache_clear"):
                function.cache_clear()


def _forget_default_device_type(patches: Patches, checkpoint: Any) -> None:
    """Drop torch's cached default type of device, which would otherwise stay the CPU after the undo."""
    default: Any = getattr(checkpoint, "DefaultDeviceType", None)
    if getattr(default, "_default_device_type", "cuda") is None:
        patches.on_undo(lambda: default.set_device_type(None))
