"""Making an allocation fail if it would pass the budget, before the system has to find memory for it.

A device's allocator takes a limit. The CPU's takes none, so on Linux the process's data limit is lowered, but only
while torch is at work: that limit also counts mapped files and untouched memory, and children would inherit it.
"""

from __future__ import annotations

import os
import sys
from typing import Any

import torch

from torchferry.cuda.memory.budget import Budget

resource: Any = __import__("resource") if sys.platform == "linux" else None

# OpenMP ends the process if it cannot start a thread, and the limit counts each one's whole stack.
_STACK = 2**23 + 2**20
_USERS_RATIO = "PYTORCH_MPS_HIGH_WATERMARK_RATIO"
_DEFAULT_FRACTIONS = {"mps": 1.7}


class Fence:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._outer: tuple[int, int] | None = None  # the process's own limits, while they are replaced
        self._device_limit: int | None = None

    def close(self, mapped: int, room: int) -> None:
        """Let the process map `room` bytes beyond the `mapped` that it has."""
        if resource:
            soft, hard = self._outer = self._outer or resource.getrlimit(resource.RLIMIT_DATA)
            limit = mapped + max(room, 0) + _STACK * (torch.get_num_threads() + 2)
            resource.setrlimit(resource.RLIMIT_DATA, (limit if soft < 0 else min(limit, soft), hard))

    def open(self) -> None:
        if outer := self._outer:
            resource.setrlimit(resource.RLIMIT_DATA, outer)
            self._outer = None

    def limit_the_device(self) -> None:
        """Hold the device's allocator to the budget, unless the user has set its limit and named no budget."""
        budget = self._budget
        is_users = budget.scripts_cap or (_USERS_RATIO in os.environ and not budget.requested())
        if not is_users and (limit := budget.share()) != self._device_limit:
            self._device_limit = limit
            self._set_fraction(max(limit, 1) / budget.backend.total_memory(budget.device))

    def remove(self) -> None:
        self.open()
        if self._device_limit is not None:
            self._set_fraction(float("inf"))

    def _set_fraction(self, fraction: float) -> None:
        if limit := getattr(self._budget.backend.module, "set_per_process_memory_fraction", None):
            limit(min(fraction, _DEFAULT_FRACTIONS.get(self._budget.device.type, 1.0)))
