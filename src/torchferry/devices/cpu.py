from __future__ import annotations

import functools
import platform
import sys

import torch

from torchferry import _torch
from torchferry.devices.base import Backend, Capabilities, distributed_backend, physical_memory

# Instruction sets that multiply in a 16-bit type. Conversion alone (f16c) does not count.
_FLOAT16_FEATURES = frozenset({"avx512_fp16", "amx_fp16"})
_BFLOAT16_FEATURES = frozenset({"avx512_bf16", "amx_bf16", "bf16"})


@functools.cache
def _cpu_info() -> dict[str, str]:
    """The first processor in /proc/cpuinfo. Other systems report nothing, and so no native 16-bit type."""
    info: dict[str, str] = {}
    try:
        with open("/proc/cpuinfo") as file:
            for line in iter(file.readline, ""):
                if not line.strip():
                    break
                key, _, value = line.partition(":")
                info[key.strip()] = value.strip()
    except OSError:
        pass
    return info


class CPU(Backend):
    type = "cpu"

    def count(self) -> int:
        return 1

    def name(self, device: torch.device) -> str:
        return _cpu_info().get("model name") or platform.machine()

    def capabilities(self, device: torch.device) -> Capabilities:
        features = set((_cpu_info().get("flags") or _cpu_info().get("Features", "")).split())
        has_kernels = torch.backends.mkldnn.is_available()
        return Capabilities(
            float64=True,
            float8=bool(_torch.FLOAT8_TYPES),
            native_float16=has_kernels and bool(features & _FLOAT16_FEATURES),
            native_bfloat16=has_kernels and bool(features & _BFLOAT16_FEATURES),
            pinned_memory=False,
            distributed_backend=distributed_backend("gloo"),
        )

    def autocast_types(self, device: torch.device) -> tuple[torch.dtype, ...]:
        return (torch.bfloat16, torch.float16) if _torch.VERSION >= (2, 2) else (torch.bfloat16,)

    def synchronize(self, device: torch.device) -> None:
        """CPU operators are synchronous, so there is nothing to wait for."""

    def generator(self, device: torch.device) -> torch.Generator:
        return torch.default_generator

    def total_memory(self, device: torch.device) -> int:
        return physical_memory()

    def used_memory(self, device: torch.device) -> int:
        """The process's resident memory, or its peak where the system tells only that."""
        if sys.platform == "win32":
            from torchferry.devices import windows

            return windows.resident_memory()
        import resource

        if sys.platform == "linux":
            with open("/proc/self/statm") as file:
                return int(file.read().split()[1]) * resource.getpagesize()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def empty_cache(self) -> None:
        """torch keeps no cache of CPU memory."""
