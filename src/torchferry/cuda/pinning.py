"""The script's pinned memory, on a device that has none."""

from __future__ import annotations

import functools
from typing import Any

import torch

from torchferry._patch.interceptor import Function, Stage, wrap_method
from torchferry._patch.ledger import Patches
from torchferry._substitutes import pinning
from torchferry.cuda.target import Target
from torchferry.findings.rules import Rule

CUDA_PINNING = Rule(
    "cuda-pinning",
    "substitute",
    "Memory is pinned for faster copies to a GPU, and ordinary memory stands in for it.",
    "Pin only `if torch.cuda.is_available()`.",
    pinning.ACTION,
)


def install(patches: Patches, target: Target) -> None:
    if not target.pretend or target.capabilities.pinned_memory:
        return

    def make_is_pinned(original: Function) -> Function:
        def is_pinned(tensor: torch.Tensor, device: Any = None) -> bool:
            return (pinning.stands_in_for_pinned(tensor) and target.caller_sees_cuda()) or original(tensor)

        return is_pinned

    def make_loader_init(original: Function) -> Function:
        def init(loader: Any, *args: Any, **kwargs: Any) -> None:
            original(loader, *args, **kwargs)
            if loader.pin_memory:
                target.log.record(CUDA_PINNING, "DataLoader(pin_memory=True)")
                loader.pin_memory, loader.pin_memory_device = False, ""

        return init

    pinning.install(patches, Stage.REDIRECT, functools.partial(target.log.record, CUDA_PINNING))
    wrap_method(patches, torch.Tensor, "is_pinned", make_is_pinned)
    wrap_method(patches, torch.utils.data.DataLoader, "__init__", make_loader_init)
