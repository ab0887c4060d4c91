"""The figures and the errors of CUDA's allocator, from c10/cuda/CUDACachingAllocator.cpp. There is no cache."""

from __future__ import annotations

from typing import Any

import torch

from torchferry._sizes import size_text
from torchferry.simulator.core import Core
from torchferry.simulator.gpu.driver import Driver

_COUNTS = ("allocation", "active", "segment")
_SIZES = ("allocated_bytes", "active_bytes", "requested_bytes")
_EVENTS = ("num_alloc_retries", "num_sync_all_streams", "num_device_alloc", "num_device_free", "num_oom_rejections")


def _figures(current: int = 0, peak: int = 0, allocated: int = 0) -> dict[str, int]:
    allocated = max(allocated, current)
    return {"current": current, "peak": max(peak, current), "allocated": allocated, "freed": allocated - current}


class Allocator:
    def __init__(self, core: Core, driver: Driver) -> None:
        self._memory, self._driver, self._size = core.state.memory, driver, driver.gpus.memory
        self._refused = [0] * len(self._memory)
        self._peak_reserved = [0] * len(self._memory)
        core.state.block_size = 512
        core.state.largest_workspace = 2**30  # a GPU's kernel needs none of what the CPU's takes for itself
        for memory in self._memory:
            memory.limit = self._size

    def out_of_memory(self, size: int, index: int) -> Exception:
        self._refused[index] += 1
        used, limit = size_text(self._memory[index].allocated), self._memory[index].limit
        asked = "more than 1EB memory" if size >= 2**60 else size_text(size)
        allowed = f"{size_text(limit)} allowed; " if limit != self._size else ""
        return torch.OutOfMemoryError(
            f"CUDA out of memory. Tried to allocate {asked}. GPU {index} has a total capacity of "
            f"{size_text(self._size)} of which {size_text(self.free_and_total(index)[0])} is free. "
            f"Including non-PyTorch memory, this process has {used} memory in use. {allowed}"
            f"Of the allocated memory {used} is allocated by PyTorch, and 0 bytes is reserved by PyTorch but "
            "unallocated."
        )

    def free_and_total(self, index: int) -> tuple[int, int]:
        return self._size - self._of(index).allocated, self._size

    def stats(self, index: int) -> dict[str, Any]:
        if not torch.cuda.is_initialized():
            return {}
        memory = self._of(index)
        pooled = {
            **dict.fromkeys(_COUNTS, _figures(memory.blocks)),
            **dict.fromkeys(_SIZES, _figures(memory.allocated, memory.peak, memory.ever_allocated)),
            "reserved_bytes": _figures(memory.high_water, self._peak_reserved[index]),
            **dict.fromkeys(("inactive_split", "inactive_split_bytes"), _figures()),
        }
        return {
            **{name: {"all": all_, "large_pool": all_, "small_pool": _figures()} for name, all_ in pooled.items()},
            **dict.fromkeys(("oversize_allocations", "oversize_segments"), _figures()),
            **dict.fromkeys(_EVENTS, 0),
            "num_ooms": self._refused[index],
            "max_split_size": -1,
        }

    def reset_peak(self, index: int) -> None:
        memory = self._of(index)
        memory.peak, self._peak_reserved[index] = memory.allocated, 0

    def reset_totals(self, index: int) -> None:
        self._refused[index] = 0

    def empty_cache(self) -> None:
        """Stop counting freed memory as reserved."""
        for index, memory in enumerate(self._memory):
            self._peak_reserved[index] = max(self._peak_reserved[index], memory.high_water)
            memory.high_water = memory.allocated

    def set_fraction(self, fraction: float, index: int) -> None:
        self._of(index).limit = max(int(fraction * self._size), 1)

    def _of(self, index: int) -> Any:
        if not 0 <= index < len(self._driver.visible()):
            raise RuntimeError(f"Invalid device argument {index}: did you call init?")
        return self._memory[index]

    def bindings(self) -> dict[str, Any]:
        return {
            "_cuda_getMemoryFraction": lambda index: self._of(index).limit / self._size,
            "_cuda_setMemoryFraction": self.set_fraction,
            "_cuda_getAllocatorBackend": lambda: "native",
            "_cuda_cudaCachingAllocator_is_enabled": lambda: True,
            "_cuda_hostMemoryStats": dict,
            "_accelerator_getMemoryInfo": self.free_and_total,
            "_accelerator_isAllocatorInitialized": lambda: torch.cuda.is_initialized(),
            **dict.fromkeys(("_cuda_memoryStats", "_accelerator_getDeviceStats"), self.stats),
            **dict.fromkeys(("_cuda_emptyCache", "_accelerator_emptyCache"), self.empty_cache),
            **dict.fromkeys(("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"), self.reset_peak),
            "_cuda_resetAccumulatedMemoryStats": self.reset_totals,
            "_accelerator_resetAccumulatedStats": self.reset_totals,
        }
