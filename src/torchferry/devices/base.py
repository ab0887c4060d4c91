"""The contract that each kind of device fulfils."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from torchferry import _torch


@dataclass(frozen=True)
class Capabilities:
    """What a device can do. The 16-bit types count as native only where the hardware does not emulate them."""

    float64: bool
    float8: bool
    native_float16: bool
    native_bfloat16: bool
    pinned_memory: bool
    distributed_backend: str | None


class Backend:
    """One kind of device. The defaults suit any accelerator whose `torch.<type>` follows torch's conventions."""

    type: str

    @property
    def module(self) -> Any:
        return getattr(torch, self.type, None)

    def count(self) -> int:
        """Return how many devices torch reports. Only an allocation proves that one works."""
        return self.module.device_count() if self.module and self.module.is_available() else 0

    def name(self, device: torch.device) -> str:
        return self.module.get_device_name(device)

    def capabilities(self, device: torch.device) -> Capabilities:
        raise NotImplementedError

    def autocast_types(self, device: torch.device) -> tuple[torch.dtype, ...]:
        """Return the types that this release of torch can autocast to, natively or not."""
        raise NotImplementedError

    def float8_types(self) -> frozenset[torch.dtype]:
        """Return the 8-bit floats that the device can hold. `Capabilities.float8` means all of them."""
        return _torch.FLOAT8_TYPES

    def synchronize(self, device: torch.device) -> None:
        self.module.synchronize(device)

    def generator(self, device: torch.device) -> torch.Generator | None:
        """Return the default generator, where this release exposes it."""
        self.module.init()
        return self.module.default_generators[device.index or 0]

    def total_memory(self, device: torch.device) -> int:
        return self.module.get_device_properties(device).total_memory

    def used_memory(self, device: torch.device) -> int:
        return self.module.memory_allocated(device)

    def empty_cache(self) -> None:
        self.module.empty_cache()


def distributed_backend(*candidates: str) -> str | None:
    """Return the first of these torch.distributed backends that this build has."""
    return next((name for name in candidates if getattr(torch.distributed, f"is_{name}_available", bool)()), None)
