"""Pinned memory only speeds up copies to a GPU, so ordinary memory stands in for it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from torchferry._patch import factories
from torchferry._patch.interceptor import Function, Stage, wrap_method
from torchferry._patch.ledger import Patches

ACTION = "ordinary memory stands in for pinned memory"

_pinned: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


def install(patches: Patches, stage: Stage, record: Callable[[str], object]) -> None:
    """Answer requests for pinned memory with ordinary memory. `record` is told the name of each such call."""

    def unpin_creation(call: factories.Creation) -> None:
        if call.kwargs.get("pin_memory"):
            record(call.operator)
            call.kwargs["pin_memory"] = False
            call.afterwards += (_mark,)

    def make_pin(original: Function) -> Function:
        def pin_memory(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            if tensor.device.type != "cpu":
                return original(tensor, *args, **kwargs)
            if stands_in_for_pinned(tensor):
                return tensor
            record("Tensor.pin_memory")
            return _mark(tensor.clone())

        return pin_memory

    factories.add_handler(patches, unpin_creation, stage)
    wrap_method(patches, torch.Tensor, "pin_memory", make_pin, stage)


def stands_in_for_pinned(tensor: torch.Tensor) -> bool:
    return id(tensor if tensor._base is None else tensor._base) in _pinned


def _mark(tensor: torch.Tensor) -> torch.Tensor:
    _pinned[id(tensor)] = tensor
    return tensor
