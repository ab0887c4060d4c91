"""The CPU's backend."""

from __future__ import annotations

import torch

from torchferry import _machine, _release, _torch
from torchferry.devices.base import Backend, Capabilities, distributed_backend

# Instruction sets that multiply in a 16-bit type. Conversion alone (f16c) does not count.
_FLOAT16_FEATURES = frozenset({"avx512_fp16", "amx_fp16"})
_BFLOAT16_FEATURES = frozenset({"avx512_bf16", "amx_bf16", "bf16"})


class CPU(Backend):
    type = "cpu"

    def count(self) -> int:
        return 1

    def name(self, device: torch.device) -> str:
        return _machine.processor_name()

    def capabilities(self, device: torch.device) -> Capabilities:
        info = _machine.processor_info()
        features = set((info.get("flags") or info.get("Features", "")).split())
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
        return (torch.bfloat16, torch.float16) if _release.AUTOCASTS_CPU_TO_ANY_TYPE else (torch.bfloat16,)

    def synchronize(self, device: torch.device) -> None:
        """CPU operators are synchronous, so there is nothing to wait for."""

    def generator(self, device: torch.device) -> torch.Generator:
        return torch.default_generator

    def total_memory(self, device: torch.device) -> int:
        return _machine.physical_memory()

    def used_memory(self, device: torch.device) -> int:
        return _machine.resident_memory()

    def empty_cache(self) -> None:
        """torch keeps no cache of CPU memory."""
