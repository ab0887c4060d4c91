"""How much memory this process has taken, and how much more it may take."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator

import torch

from torchferry import _container, _machine, _torch, devices
from torchferry._patch import children
from torchferry.cuda.memory import data_limit

_USERS_RATIO = "PYTORCH_MPS_HIGH_WATERMARK_RATIO"
_DEFAULT_FRACTIONS = {"mps": 1.7}  # of the device's memory, that its allocator gives out
_LARGEST_MARGIN = 2**30
_SECONDS_BETWEEN_SURVEYS = 0.1


class Budget:
    """It counts what the process takes after this is made. `requested` gives the size that the user named, if any."""

    def __init__(self, device: torch.device, requested: Callable[[], int | None]) -> None:
        self.device, self.backend, self._named = device, devices.backend_of(device), requested
        self.is_device_started = False  # asking MPS for a figure would start it before the script has set it up
        self.scripts_cap: int | None = None  # from `torch.cuda.set_per_process_memory_fraction`
        self._start = _machine.private_memory()[0]
        self._default: int | None = None
        self._limit, self._next_survey = 0, 0.0
        self._device_limit: int | None = None
        self._surveyed_for: object = None

    def requested(self) -> int | None:
        """Return the size that the user named. A simulated Mac's gives way to the user's ratio, as a real one's."""
        return None if _USERS_RATIO in os.environ and children.simulated_type() == "mps" else self._named()

    def used(self, private: int | None = None) -> int:
        """Return the bytes taken. `private` is the process's private memory, if the caller has just read it."""
        on_host = (_machine.private_memory()[0] if private is None else private) - self._start
        # Some systems count a device's memory as the process's and some do not, so a sum could count it twice.
        return max(on_host, self.backend.used_memory(self.device) if self.is_device_started else 0, 0)

    def limit(self) -> int:
        """Return the bytes that it may take in all."""
        settings = self.requested(), self.scripts_cap
        if time.monotonic() >= self._next_survey or settings != self._surveyed_for:
            self._limit, self._surveyed_for = self._survey(), settings
            self._next_survey = time.monotonic() + _SECONDS_BETWEEN_SURVEYS
        return self._limit

    def share(self) -> int:
        """Return this rank's part of the budget, whatever other programs have taken since the start."""
        if self._default is None:
            self._default = self.used() + min(free - _margin(total) for free, total in _free_memory(with_swap=False))
        return max(self.requested() or self._default, 0) // _local_ranks()

    def total(self) -> int:
        """Return the size of the GPU that the script is shown: the device's, or the budget if the user named less."""
        total = self.backend.total_memory(self.device)
        return min(total, self.share()) if self.requested() else total

    def limit_the_device(self) -> None:
        """Hold the device's allocator to the budget, unless the user has set its limit and named no budget."""
        is_users = self.scripts_cap or (_USERS_RATIO in os.environ and not self.requested())
        if not is_users and (limit := self.share()) != self._device_limit:
            self._device_limit = limit
            self._set_fraction(max(limit, 1) / self.backend.total_memory(self.device))

    def release_the_device(self) -> None:
        if self._device_limit is not None:
            self._set_fraction(float("inf"))

    def _set_fraction(self, fraction: float) -> None:
        if limit := getattr(self.backend.module, "set_per_process_memory_fraction", None):
            limit(min(fraction, _DEFAULT_FRACTIONS.get(self.device.type, 1.0)))

    def _survey(self) -> int:
        # Other processes, such as a DataLoader's workers, may have grown. They get half of the margin.
        sources = _free_memory(with_swap=self.requested() is not None)
        left = self.used() + min(free - _margin(total) // 2 for free, total in sources)
        return max(min(self.share(), self.scripts_cap or left, left), 1)

    def after_fork(self) -> None:
        self._start, self.is_device_started, self._next_survey = _machine.private_memory()[0], False, 0.0


def _margin(total: int) -> int:
    return min(total // 10, _LARGEST_MARGIN)


def _local_ranks() -> int:
    world = torch.distributed.get_world_size() if _torch.is_distributed() else 1
    return int(os.environ.get("LOCAL_WORLD_SIZE") or max(world // int(os.environ.get("SLURM_NNODES") or 1), 1))


def _free_memory(with_swap: bool) -> Iterator[tuple[int, int]]:
    """Yield the free and the total bytes under each limit: the machine's, a container's, and `ulimit -d`."""
    yield _machine.free_memory(with_swap), _machine.physical_memory()
    yield from _container.memory_limits()
    if limit := data_limit.users():
        yield limit - _machine.private_memory()[1], limit
