"""Telling whether the program, or one test, has put anything on the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from torchferry import _release, _torch
from torchferry._patch.ledger import Patches


def watch(patches: Patches, device_type: str) -> Callable[[], bool]:
    """Return a function that says whether the device was used since it was last called, or holds anything now."""
    return _watch_gpus() if device_type == "cuda" else _watch_mps(patches)


def _watch_gpus() -> Callable[[], bool]:
    totals = [0]

    def was_used() -> bool:
        indices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        totals.append(sum(torch.cuda.memory_stats(index).get("allocated_bytes.all.allocated", 0) for index in indices))
        return totals.pop(0) != totals[0]

    return was_used


def _watch_mps(patches: Patches) -> Callable[[], bool]:
    """MPS was used if it has memory to give back, or holds more than it did."""
    if not _release.MPS_HAS_ITS_MODULE:
        return lambda: True  # there is no way to tell
    held, is_used = 0, False

    def make(original: Any) -> Any:
        def empty_cache() -> None:
            nonlocal held, is_used
            before, held_before = torch.mps.driver_allocated_memory(), held
            original()
            held = torch.mps.driver_allocated_memory()
            is_used |= before > held_before and (held < before or torch.mps.current_allocated_memory() > 0)

        return empty_cache

    def was_used() -> bool:
        nonlocal is_used
        if not torch.mps._is_in_bad_fork():
            _torch.C._mps_emptyCache()
        answer, is_used = is_used, False
        return answer

    for name in ("_mps_emptyCache", "_accelerator_emptyCache"):
        patches.wrap(_torch.C, name, make)
    return was_used
