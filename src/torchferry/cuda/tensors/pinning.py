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
    if target.capabilities.pinned_memory:
        return

    def make_is_pinned(original: Function) -> Function:
        def is_pinned(tensor: torch.Tensor, device: Any = None) -> bool:
            return (pinning.stands_in_for_pinned(tensor) and target.caller_sees_cuda()) or original(tensor)

        return is_pinned

    def make_iterator_init(original: Function) -> Function:
        def init(iterator: Any, loader: Any) -> None:
            asked = loader.pin_memory, getattr(loader, "pin_memory_device", "")
            if not asked[0]:
                return original(iterator, loader)
            target.log.record(CUDA_PINNING, "DataLoader(pin_memory=True)")
            # torch would warn that there is no accelerator, and copy nothing.
            loader.pin_memory, loader.pin_memory_device, iterator._pins_in_place_of_torch = False, "", True
            try:
                return original(iterator, loader)
            finally:
                loader.pin_memory, loader.pin_memory_device = asked

        return init

    def make_next(original: Function) -> Function:
        def next_batch(iterator: Any) -> Any:
            batch, pin = original(iterator), loaders._utils.pin_memory.pin_memory
            return pin(batch) if hasattr(iterator, "_pins_in_place_of_torch") else batch

        return next_batch

    loaders: Any = torch.utils.data.dataloader
    pinning.install(patches, Stage.REDIRECT, functools.partial(target.log.record, CUDA_PINNING))
    wrap_method(patches, torch.Tensor, "is_pinned", make_is_pinned)
    wrap_method(patches, loaders._BaseDataLoaderIter, "__init__", make_iterator_init)
    wrap_method(patches, loaders._BaseDataLoaderIter, "__next__", make_next)
